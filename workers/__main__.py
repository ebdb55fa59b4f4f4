from milena.workers.cli import main

main(prog_name="milena")
