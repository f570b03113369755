"""Sessions in which each rank of a job is a worker, all on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface"),
    pytest.mark.xdist_group("torchrun"),
]

HERE = Path(__file__).parent
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(HERE.parents[1] / "support")}


def together(commands, folder):
    """Each command's process, standard output and standard error, once all have ended."""
    files = [(folder / f"out{n}", folder / f"err{n}") for n in range(len(commands))]
    with ExitStack() as stack:
        processes = []
        for command, paths in zip(commands, files, strict=True):
            out, err = (stack.enter_context(path.open("w")) for path in paths)
            process = subprocess.Popen(
                command, stdout=out, stderr=err, env=os.environ | ENVIRONMENT
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            processes.append(process)
        for process in processes:
            process.wait(500)
    return [(p, *(f.read_text() for f in fs)) for p, fs in zip(processes, files, strict=True)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """By scenario, its outcome on each rank that lived through it."""
    folder = tmp_path_factory.mktemp("job")
    script = [sys.executable, "-P", HERE / "rank_script.py"]
    ended = together([[*script, str(rank), folder] for rank in range(3)], folder)
    assert [p.returncode for p, _, _ in ended] == [0, 0, -9], [err for _, _, err in ended]
    outcomes = {"pids": [process.pid for process, _, _ in ended]}
    for line in (line for _, out, _ in ended for line in out.splitlines()):
        ((name, outcome),) = json.loads(line).items()
        outcomes.setdefault(name, []).append(outcome)
    return outcomes


def test_ranks_pass_the_suite_of_collectives(job):
    assert job["collectives"] == [[job["pids"], 5]] * 3


def test_every_rank_gets_the_whole_result_and_the_first_saves(job):
    y = (np.arange(12).reshape(2, 6) @ np.arange(24).reshape(4, 6).T).tolist()
    for compiled, loaded, refused, unsaved in job["calls"]:
        assert compiled == loaded == y
        assert '"x" must have shape' in refused and "it is a file" in unsaved


def test_one_ranks_exception_reaches_all_and_they_go_on(job):
    for message, values in job["function_fault"]:
        assert re.match(r"(?s)worker 1 failed.*ZeroDivisionError", message)
        assert values == [2, 3, 6]


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("other_code", "0 and 2 were given different programs: they differ in the compiled code"),
        ("other_weights", '0 and 1 were given different programs: they differ in the weight "w"'),
        ("other_mesh", "0 and 2 were given different programs: they differ in the mesh"),
        ("too_few_workers", "the job has 3 ranks, but the mesh has 2 workers"),
        ("other_inputs", "0 and 2 made different calls: they differ in its arguments"),
        ("other_calls", "0 and 1 made different calls: they differ in the operation"),
    ],
)
def test_all_ranks_find_out_that_they_differ(job, scenario, message):
    assert [message in each for each in job[scenario]] == [True] * 3, job[scenario]


@pytest.mark.parametrize(
    ("scenario", "ranks", "pattern", "seconds"),
    [
        ("collective_fault", 3, r"(?s)worker 2 failed in all_reduce.*ZeroDivisionError", 5),
        ("stuck", 2, "worker 2 .* within the timeout of 3 s", 30),
        ("killed", 2, "worker 2 died", 5),
    ],
)
def test_a_fault_in_a_collective_stops_all_ranks(job, scenario, ranks, pattern, seconds):
    assert len(job[scenario]) >= ranks
    for message, taken, is_closed in job[scenario][:ranks]:
        assert re.match(pattern, message), message
        assert taken < seconds and is_closed


def test_the_callers_process_group_outlives_the_sessions(job):
    assert job["own_group"] == [3] * 3


def test_two_agents_generate_as_two_nodes(tmp_path):
    import tiny_llama

    from meshloom.tools.meshloom import main

    model, saved = tiny_llama.save(tmp_path / "model"), str(tmp_path / "saved")
    assert main(["compile", str(model), "-o", saved, "--mesh", "tp=2", "--target", "cpu"]) == 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    meshloom = Path(sys.executable).with_name("meshloom")
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    agent += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = ["--no-python", meshloom, "generate", saved, "--session", "torchrun", "--json"]
    command += ["--prompt", "Hello", "--max-new-tokens", "6"]
    first, second = together([[*agent, f"--node-rank={n}", *command] for n in (0, 1)], tmp_path)
    assert (first[0].returncode, second[0].returncode) == (0, 0), (first[2], second[2])
    tokens, _ = tiny_llama.reference(model, tiny_llama.tokenizer().encode("Hello"), 6)
    assert json.loads(first[1])["tokens"] == tokens
    assert "loading" in first[2] and "loading" not in second[2] and second[1] == ""
