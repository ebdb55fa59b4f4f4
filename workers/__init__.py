"""What runs: the Faust app and its driver, the file job, metrics and the command line."""
