"""Jobs and pools on virtual hosts, and faults at a moment of the test's choice."""

from concurrent import futures

import pytest
from conftest import HANG, first_event

import rankrun


def test_a_job_runs_on_virtual_hosts():
    done = rankrun.run(["hostname"], virtual_hosts=3, capture_output=True, text=True, check=True)
    assert sorted(done.stdout.split()) == ["host1", "host2", "host3"]


def test_a_killed_host_fails_its_job_and_the_pool_goes_on():
    with rankrun.Pool(virtual_hosts=3, slots_per_host=1) as pool:
        assert pool.hosts == {"host1": 1, "host2": 1, "host3": 1}
        job = pool.submit(HANG, ranks=3, stdout=rankrun.DEVNULL)
        first_event(job, "started")
        pool.inject("kill", "host2")
        failure = job.result().failure
        assert (failure.kind, list(failure.hosts)) == ("host_lost", ["host2"])
        done = pool.submit(["hostname"], ranks=2, capture_output=True, text=True).result()
        assert sorted(done.stdout.split()) == ["host1", "host3"]
        with pytest.raises(ValueError, match="host2 has been killed"):
            pool.restore("host2")


@pytest.mark.parametrize("fault", ["pause", "cut"])
def test_a_host_is_silent_until_it_is_restored(fault):
    with rankrun.Pool(virtual_hosts=2) as pool:
        pool.inject(fault, "host2")
        held = pool.submit(["hostname"], hosts="host2", capture_output=True)
        assert pool.submit(["true"], hosts="host1").result().returncode == 0
        with pytest.raises(futures.TimeoutError):
            held.result(timeout=0.2)
        pool.restore("host2")
        assert held.result().stdout == b"host2\n"


def test_faults_that_cannot_be_given_are_refused(pool):
    with pytest.raises(ValueError, match="no running virtual hosts"):
        pool.inject("kill", "host1")
    with rankrun.Pool(virtual_hosts=2) as virtual:
        with pytest.raises(ValueError, match="only host1 and host2"):
            virtual.inject("kill", "host3")
        with pytest.raises(ValueError, match="choose kill, pause or cut"):
            virtual.inject("melt", "host1")
