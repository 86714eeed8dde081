"""The benchmarks' arithmetic on times, with a scripted clock."""

import pytest

from fusedops.bench import timing


@pytest.mark.parametrize("rounds", [1, 2, 3, 9])
def test_one_slow_run_of_a_probe_does_not_lower_the_limit(rounds):
    def probe(work):
        return timing.Probe(iter([5.0] + [1.0] * 20).__next__, work)

    class Scripted(timing.Machine):
        def _make_probes(self):
            return probe(30), probe(200)

        def seconds(self, run):
            return run()

    timings = Scripted().time({"rival": lambda: 2.0}, rounds)
    assert (timings.seconds, timings.bytes_per_second, timings.flops_per_second) == ({"rival": 2.0}, 30, 200)
