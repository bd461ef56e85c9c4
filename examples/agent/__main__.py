"""Asks the agent three questions."""

from examples.launch import require_servers, running

QUESTIONS = ["Why is the sky blue?", "How do bees find home?", "What makes bread rise?"]


def main():
    require_servers()

    from .tasks import research

    with running("examples.agent.tasks") as (provider, wait_until):
        for question in QUESTIONS:
            research.send(question)
        wait_until(lambda: all(provider.calls_to("/mails", question=each) for each in QUESTIONS))

    paid = sum(len(provider.calls_to(path)) for path in ("/plans", "/batches", "/answers"))
    polls, replies = len(provider.calls_to("/batches/poll")), len(provider.calls_to("/mails"))
    print(f"{len(QUESTIONS)} questions: {paid} paid calls, {polls} polls, {replies} replies")


if __name__ == "__main__":
    main()
