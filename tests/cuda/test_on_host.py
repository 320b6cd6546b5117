"""The CUDA kernels, executed on the host. See host.py."""

from contextlib import closing

import pytest

from tests.cuda.host import HostBuild

# The instruction set means nothing to this build, so one of them stands for the back end. Left out
# are the few tests whose size or number of calls would take minutes with a fiber for each thread.
TOO_SLOW = "gradcheck or opcheck or several or wide_map"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda-on-host")
    with closing(HostBuild(folder, changeable=["active_rotated_filter", "prior_box"])) as built:
        yield built


def test_the_operator_tests_pass(host):
    halves = {"deform": 100, "not deform": 300}
    options = [("tests/ops", "-k", f"baseline and {half} and not ({TOO_SLOW})") for half in halves]
    statuses, counts, outputs = zip(*host.run_together(host.library, options), strict=True)
    assert statuses == (0, 0), "\n".join(output[-6000:] for output in outputs)
    for passed, least in zip(counts, halves.values(), strict=True):
        assert passed >= least


def test_launches_index_tables_and_the_first_use(host):
    status, passed, output = host.run(
        host.library, "tests/cuda/inside_host.py", MMEXT_NO_SELFCHECK=""
    )
    assert status == 0, output[-6000:]
    assert passed >= 11


def test_a_removed_barrier_is_caught(host):
    library = host.with_fault(
        "active_rotated_filter", "__syncthreads();  // The filters are staged.", ""
    )
    status, _, output = host.run(library, "tests/ops/test_active_rotated_filter.py", "-k", "golden")
    assert status != 0
    assert 'assert torch.equal(output, case["output"])' in output

    # The check at first use refuses that kernel too.
    status, _, output = host.run(
        library, "tests/ops/test_active_rotated_filter.py", "-k", "golden", MMEXT_NO_SELFCHECK=""
    )
    assert "SelfCheckError: active_rotated_filter forward gives wrong results" in output
    assert "set MMEXT_CPU_FALLBACK=1" in output

    # The setting that it names brings the right answers.
    options = ("tests/ops/test_active_rotated_filter.py", "-k", "golden")
    status, passed, output = host.run(
        library, *options, MMEXT_NO_SELFCHECK="", MMEXT_CPU_FALLBACK="1"
    )
    assert (status, passed > 0) == (0, True), output[-6000:]
    assert "It runs on the CPU, as MMEXT_CPU_FALLBACK asks" in output


def test_a_bound_that_is_off_by_one_is_caught(host):
    library = host.with_fault("prior_box", "i < job.boxes", "i <= job.boxes")
    status, _, output = host.run(library, "tests/ops/test_prior_box.py", "-k", "golden")
    assert status != 0
    assert "AddressSanitizer: heap-buffer-overflow" in output
