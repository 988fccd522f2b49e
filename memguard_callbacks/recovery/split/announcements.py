"""Telling the user that steps run on microbatches, and how they differ. Each thing is said once."""

from memguard_callbacks.recovery.announcements import Announcer, Applied, Outlook
from memguard_callbacks.recovery.remedy import Shortage
from memguard_callbacks.recovery.split import sizing
from memguard_callbacks.recovery.split.batches import CuttableBatch
from memguard_callbacks.recovery.split.findings import ONCE_PER_PIECE, Findings


class MicrobatchAnnouncer:
    """One for each phase."""

    def __init__(self, shortage: Shortage) -> None:
        self._shortage = shortage
        self._run = shortage.attempts.run
        self._most_parts = 0
        self._told_causes: set[str] = set()

    def announce(self, batch: CuttableBatch, parts: int, findings: Findings) -> None:
        """Tell of a step that has fitted in so many microbatches, if anything about it is new."""
        run, phase = self._run, self._shortage.phase
        if parts > self._most_parts:
            self._announce_fit(batch, parts, findings)
            self._most_parts = parts
        if causes := {k: v for k, v in findings.causes().items() if k not in self._told_causes}:
            self._told_causes.update(causes)
            run.log.record(
                "approximate",
                f"a split {phase} step may differ from the whole one: "
                f"{'; '.join(causes.values())}.",
                quiet=list(causes) == [ONCE_PER_PIECE] and run.settings.split_step == "first",
                phase=phase,
                causes=list(causes),
                layers=sorted(findings.batch_norms),
            )

    def _announce_fit(self, batch: CuttableBatch, parts: int, findings: Findings) -> None:
        shortage, phase = self._shortage, self._shortage.phase
        rows = sum(batch.shard_rows(range(batch.rows)))
        each = sum(batch.shard_rows(range(sizing.largest_piece(batch.rows, parts))))
        shared = f" over {batch.replicas} replicas" if batch.replicas > 1 else ""
        what = "one update" if phase == "training" else "one result"
        details = {"scope": "step", "rows": rows, "piece_rows": each, "replicas": batch.replicas}
        announcer = Announcer(self._run, phase, rows, shortage.resource)
        account = None
        if announcer.is_news:
            account = self._run.causes.account_for_recovery(phase, shortage.error, False)
        announcer.announce_fit(
            [Applied("split", f"{parts} microbatches of {each}{shared}, and {what}", {**details})],
            Outlook(None, each, account),
            [f"Such a step takes about as long as {parts} of that size.", *findings.remarks()],
        )
