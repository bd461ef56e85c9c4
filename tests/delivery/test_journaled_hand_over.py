"""A hand-over that reaches the store late, from the journal."""

from dramatiq_fence.ledger.journal import Journal
from dramatiq_fence.model import rules
from tests.attempt.local import App

from .local import eventually, working


def test_it_does_not_bring_back_a_job_that_has_finished_and_expired(tmp_path):
    app, handed_over = App(lease_ttl=1000, record_ttl=100, journal=tmp_path), []

    async def body(run):
        claim = run.attempt._claim
        handed_over.append((claim.key, claim.id, rules.hand_over(claim.entry, claim.id)))

    message = app.run(body)
    eventually(lambda: app.fence.record(message) is None, "the record to expire")
    installation = app.runs[0]._delivery.installation
    Journal(installation.journal_folder, installation.namespace, None, None, None).write(*handed_over[0])
    [file] = tmp_path.rglob(f"*{message.message_id}*")
    with working(app.broker):
        eventually(lambda: not file.exists(), "the journal to be read")
        assert app.fence.record(message) is None
    assert len(app.runs) == 1
