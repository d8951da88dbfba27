"""Population-based training: a source of jobs, each of which is one member's turn.

A turn trains to the end of a generation. A member is judged only when there is room for its next
turn, so nothing waits for the others, and as many of them as can be have caught up. One of the
worst then becomes a fork of one of the best, in its own folder.
"""

import contextlib
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..config.changes import defining_differences
from ..config.resume_overrides import overridden
from ..config.schema import Config, Values
from ..errors import RequestError
from ..stored.branching import fork_in_place
from ..stored.checkpoints import Checkpoints
from ..stored.folder import last_score, read_record
from ..stored.lock import in_use
from ..stored.metrics import finite
from ..stored.origin import Fork, read_origin
from ..stored.private import link_or_copy
from ..stored.run_status import run_status
from .generations import Generations, Member, Result
from .job import Job
from .queue import JobSource, Queue
from .space import Chosen, Space, described
from .winner import described_score, write_winner

_KEPT = "generations"  # the folder of the checkpoints that may still be copied
_MOST_KILLS = 3  # in one generation, after which a member counts as failed
_MOST_DRAWS = 100

MakeConfig = Callable[[Chosen], Config]  # it raises if the values do not go together
MakeJob = Callable[[Member, Config, int | None], Job]  # with the timestep at which its turn ends


class Population(JobSource):
    """Gives each member its turns, and has the worst copy the best."""

    def __init__(
        self, state: Generations, space: Space, sweep: Path, config: MakeConfig, job: MakeJob
    ) -> None:
        self._state, self._space, self._sweep = state, space, sweep
        self._make_config, self._make_job = config, job
        self._kills: Counter[tuple[int, int]] = Counter()
        for member in state.members:
            if member.copies is not None:  # the launcher was killed as it did this
                self._copy(member)
            if member.has_ended and self._result(member).score is None:
                member.has_ended = False  # it gets another try
        super().__init__([self._turn(member) for member in state.members])
        total = config(state.members[0].chosen).total_timesteps
        for each in self.jobs:
            if run_status(each.folder).has_reached(total):
                each.status = "finished"
        self._unqueued = [each for each in self.jobs if not each.settled]
        self.needs = [each.task.needs for each in self._unqueued]
        self.title = f"A population of {len(self.jobs)} over {', '.join(space.searched)},"

    def feed(self, queue: Queue) -> None:
        members = self._state.members
        for job in sorted(self._unqueued, key=lambda job: members[job.number].generation):
            queue.add([job], held=members[job.number].has_ended)
        self._unqueued = []
        for member, job in zip(members, self.jobs, strict=True):
            if not member.has_ended and queue.holds(job):
                self._note_end(member, job)
            elif not member.has_ended and job.status == "failed" and not queue.halted:
                self._note_failure(member, job, queue)
        waiting = [member for member in members if self._is_waiting(member, queue)]
        if waiting and queue.room > 0:
            # The worst last, since they have most to gain from knowing more results.
            waiting.sort(key=lambda member: (member.generation, self._state.place_of(member)))
            for member in waiting:
                if queue.room > 0:
                    self._judge(member, queue)

    def summary(self) -> str:
        """Describe the best member that has finished, and write its experiment file."""
        scores = {job.number: _finite_score(job.folder) for job in self.jobs if job.settled}
        scored = {number: score for number, score in scores.items() if score is not None}
        if all(job.settled for job in self.jobs):
            self._drop_unneeded()
        if not scored:
            return "No member has finished with a score."
        best = max(scored, key=lambda number: self._state.sign * scored[number])
        member, folder = self._state.members[best], self.jobs[best].folder
        config = self._make_config(member.chosen)
        score = described_score(config.eval.metric, scored[best])
        values = _as_schedule(config.written, read_origin(folder).forks)
        caveat = ""
        if any(read_record(job.folder).get("earlier_totals") for job in self.jobs):
            caveat = " The total was raised midway, so one run on its schedule may end otherwise."
        write_winner(self._sweep, values, f"Member {best}, with {score}.{caveat}")
        return (
            f"The best member is {best}, with {score}. Its values changed "
            f"{len(values['schedule'])} time(s), and ended as {described(member.chosen)}."
            f"{caveat}"
        )

    def _turn(self, member: Member) -> Job:
        config = self._make_config(member.chosen)
        until = member.generation * self._state.settings.every
        job = self._make_job(member, config, until if until < config.total_timesteps else None)
        job.name = f"member {member.number}: {described(member.chosen)}"
        return job

    def _add_turn(self, member: Member, queue: Queue) -> None:
        self.jobs[member.number] = self._turn(member)
        queue.add([self.jobs[member.number]])

    def _result(self, member: Member) -> Result:
        return self._state.ranked(member.generation)[self._state.place_of(member)]

    def _is_waiting(self, member: Member, queue: Queue) -> bool:
        job = self.jobs[member.number]
        return member.has_ended and (queue.holds(job) or job.status == "failed")

    def _note_end(self, member: Member, job: Job) -> None:
        checkpoint = Checkpoints(job.folder).files()[0]
        score, forks = _finite_score(job.folder), read_origin(job.folder).forks
        result = Result(
            member.number, member.generation, score, int(checkpoint.stem), member.chosen
        )
        if score is not None:
            (self._sweep / _KEPT).mkdir(exist_ok=True)
            link_or_copy(checkpoint, self._kept(result))
            result = replace(result, forks=forks, is_kept=True)
        self._end(member, result)

    def _note_failure(self, member: Member, job: Job, queue: Queue) -> None:
        """A member that was killed is no worse for that. Any other waits to copy a better one."""
        self._kills[member.number, member.generation] += 1
        if job.killed and self._kills[member.number, member.generation] <= _MOST_KILLS:
            queue.display.say(f"Member {member.number} goes on from its last checkpoint.")
            self._add_turn(member, queue)
        else:
            self._end(member, Result(member.number, member.generation, None))

    def _end(self, member: Member, result: Result) -> None:
        self._state.note(result)
        member.has_ended = True
        self._drop_unneeded()

    def _judge(self, member: Member, queue: Queue) -> None:
        settings, job = self._state.settings, self.jobs[member.number]
        generator = random.Random(f"{settings.seed}/{member.generation}/{member.number}")
        donor = self._state.donor_for(member, generator)
        if donor and not in_use(job.folder):
            member.chosen = self._perturbed(donor.chosen, generator)
            member.copies = donor.member
            self._state.write(self._sweep)
            self._copy(member)
            queue.display.say(
                f"Member {member.number} copies member {donor.member} at {donor.timesteps:,} "
                f"steps, with {described(member.chosen)}"
            )
        elif job.status == "failed":
            return
        else:
            self._advance(member)
        self._add_turn(member, queue)

    def _perturbed(self, chosen: Chosen, generator: random.Random) -> Chosen:
        for _ in range(_MOST_DRAWS):
            values = self._space.perturbed(chosen, self._state.settings.resample, generator)
            with contextlib.suppress(RequestError):
                self._make_config(values)
                if values != chosen:  # or it would repeat the donor, bit for bit
                    return values
        return chosen

    def _copy(self, member: Member) -> None:
        """Make a member a fork of its donor. It may be done again, if it was cut short."""
        ranked = self._state.ranked(member.generation)
        [donor] = (each for each in ranked if each.member == member.copies)
        before, after = self._make_config(donor.chosen), self._make_config(member.chosen)
        parent, folder = self._sweep / str(donor.member), self._sweep / str(member.number)
        changes = defining_differences(before.written, after.written)
        fork = Fork.of(parent, read_record(parent).get("id"), donor.timesteps, before.seed, changes)
        fork_in_place(folder, self._kept(donor), [*donor.forks, fork], after.written)
        member.copies = None
        self._advance(member)

    def _advance(self, member: Member) -> None:
        member.generation += 1
        member.has_ended = False
        self._state.write(self._sweep)

    def _drop_unneeded(self) -> None:
        unsettled = (m for m in self._state.members if not self.jobs[m.number].settled)
        unneeded = self._state.unneeded(min((m.generation for m in unsettled), default=math.inf))
        for result in unneeded:
            result.is_kept, result.forks = False, []
        self._state.write(self._sweep)  # first, so that it never lists a file that has gone
        for result in unneeded:
            self._kept(result).unlink(missing_ok=True)

    def _kept(self, result: Result) -> Path:
        return self._sweep / _KEPT / f"{result.generation}-{result.member}.zip"


def _finite_score(run: Path) -> float | None:
    return finite(last_score(read_record(run)))


def _as_schedule(values: Values, forks: list[Fork]) -> Values:
    """Return the values with which a run's first ancestor started, and the changes since."""
    for fork in reversed(forks):
        values = overridden(values, fork.was)
    entries = [{"timesteps": fork.timesteps, **fork.changes} for fork in forks if fork.changes]
    return values | {"schedule": entries}
