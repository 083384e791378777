"""Which rows run next."""

from hypothesis import given
from hypothesis import strategies as st

from adjudge.engine.batcher import Scheduling
from adjudge.engine.job import Job
from adjudge.engine.packed import JobQueue
from adjudge.plan.batch import TokenSequence

JOBS = st.lists(
    st.tuples(
        st.lists(st.tuples(st.integers(1, 30), st.integers(0, 2)), min_size=1, max_size=4),
        st.integers(-1, 1),
        st.booleans(),
    ),
    max_size=12,
)


def row(length, token=0):
    return TokenSequence([0], ids=[token] * length)


@given(JOBS, st.integers(1, 60), st.integers(1, 5), st.sampled_from(["fcfs", "priority"]))
def test_batches_are_full_in_order_and_hold_every_live_row_once(shapes, budget, max_jobs, policy):
    queue, live = JobQueue(Scheduling(policy, max_jobs)), []
    for rows, priority, cancelled in shapes:
        queue.push(job := Job([row(*shape) for shape in rows], priority))
        job.cancel() if cancelled else live.append(job)
    live.sort(key=lambda job: job.priority if policy == "priority" else 0)
    due = [(job, index) for job in live for index in range(len(job.sequences))]

    while claims := queue.take(budget):
        places = [place for places in claims.values() for place in places]
        assert all(job.sequences[index] == each for each in claims for job, index in claims[each])
        assert len(places) == len(set(places)) and set(places) == set(due[: len(places)])
        del due[: len(places)]
        tokens, jobs = sum(each.length for each in claims), {job for job, _ in places}
        assert (tokens <= budget or len(claims) == 1) and len(jobs) <= max_jobs
        if due:
            job, index = due[0]
            assert tokens + job.sequences[index].length > budget or (len(jobs) == max_jobs and job not in jobs)
    assert not due and not queue


def test_abandoned_jobs_do_not_pile_up_behind_a_live_one():
    queue = JobQueue()
    queue.push(Job([row(1)]))
    for _ in range(10_000):
        queue.push(job := Job([row(2)]))
        job.cancel()
    assert len(queue) < 100 and list(queue.take(100)) == [row(1)]
