"""One streamed run of an agent with one tool, in each framework. Each gives the agent's last words."""

import os

QUESTION = "How do I get to the castle?"

# No framework may report to its maker.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}


async def pydantic_ai(url, model, tool):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def read_all(context, events):
        async for _ in events:
            pass

    provider = OpenAIProvider(base_url=f"{url}/v1", api_key="any-key")
    agent = Agent(OpenAIChatModel(model, provider=provider), tools=[tool])
    return (await agent.run(QUESTION, event_stream_handler=read_all)).output


async def pydantic_ai_on_interactions(url, model, tool):
    from pydantic_ai import Agent
    from pydantic_ai.models.google_interactions import GoogleInteractionsModel
    from pydantic_ai.providers.google import GoogleProvider

    async def read_all(context, events):
        async for _ in events:
            pass

    provider = GoogleProvider(base_url=url, api_key="any-key")
    agent = Agent(GoogleInteractionsModel(model, provider=provider), tools=[tool])
    return (await agent.run(QUESTION, event_stream_handler=read_all)).output


async def langchain(url, model, tool):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model=model, base_url=f"{url}/v1", api_key="any-key", streaming=True), [tool])
    return (await agent.ainvoke({"messages": [("user", QUESTION)]}))["messages"][-1].text


async def openai_agents(url, model, tool):
    import agents
    import openai

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="any-key") as sdk:
        agent = agents.Agent(
            "guide",
            model=agents.OpenAIResponsesModel(model, sdk),
            tools=[agents.function_tool(tool)],
            model_settings=agents.ModelSettings(store=False),
        )
        run = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in run.stream_events():
            pass
        return run.final_output


FRAMEWORKS = {
    "pydantic-ai": pydantic_ai,
    "pydantic-ai-interactions": pydantic_ai_on_interactions,
    "langchain": langchain,
    "openai-agents": openai_agents,
}
