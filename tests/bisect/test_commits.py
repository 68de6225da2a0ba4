"""Searching a repository's commits."""

import re
import shlex

from expecttest import assert_expected_inline

from tests.bisect.toys import FAILS, PASSES, PROBE, log_of, snapshot, write


def test_report_names_the_commit_and_its_command_shows_the_failure_again(bench):
    bench.history(PASSES, PASSES)
    files = {"toy/__init__.py": FAILS, "a file.txt": "", "setup.py": "install_requires = ['torch<2']"}
    culprit = bench.commit(files, "Break [bold]it\x1b[0m")
    bench.history(FAILS)
    done = bench.bisect(*bench.ends())

    assert done.returncode == 0
    report, _, places = done.stdout.partition("\nLog: ")
    report = re.sub(r"torch \S+ in use", "torch X in use", report)
    assert_expected_inline(
        report.replace(culprit, "HASH").replace(culprit[:9], "SHORT"),
        """\
First bad commit: HASH
  Break [bold]it\\x1b[0m

Changed files:
  a file.txt
  setup.py
  toy/__init__.py

Failure at SHORT:
  test_probe.py::test_value
  AssertionError: assert 2 == 1
   +  where 2 = toy.VALUE

Note: SHORT asks for torch<2, which excludes the torch X in use.
To rule that out as the cause, choose another environment with --python.
""",
    )
    assert re.search(rf"about \d steps? left +{culprit[:9]} +bad +[\d.]+ s", done.stderr)
    again = bench.run(*shlex.split(places.partition("Again: ")[2]))
    assert again.returncode == 1
    assert "assert 2 == 1" in again.stdout
    assert not list(bench.temp.iterdir())


def test_checkout_is_neither_changed_nor_tested_even_when_the_probe_runs_inside_it(bench):
    first = {"toy/__init__.py": PASSES, "tests/test_it.py": PROBE, "probe.py": PROBE}
    _, culprit, _ = bench.history(first, FAILS, FAILS)
    write(
        bench.repo, {"toy/__init__.py": "VALUE = 1  # uncommitted", "conftest.py": "", "staged.txt": "work"}
    )
    bench.git("add", "staged.txt")
    before = snapshot(bench.repo)
    bench.env["GIT_DIR"] = str(bench.repo / ".git")  # as in a hook

    result = bench.search(cwd=bench.repo, probe=["tests", "probe.py"])

    assert result["first_bad"] == culprit
    assert "imported toy from" in log_of(result)
    assert snapshot(bench.repo) == before


def test_first_fixed_commit_in_a_src_layout(bench):
    commits = bench.history(*({"src/toy/__init__.py": source} for source in (FAILS, FAILS, PASSES, PASSES)))
    result = bench.answer("--repo", bench.repo, "--fixed", "--bad", commits[0], "--good", commits[-1])
    assert (result["first_fixed"], result["first_bad"], result["exit"]) == (commits[2], None, 0)


def test_wrong_ends_are_both_named(bench):
    bench.history(FAILS, FAILS, PASSES)
    result = bench.search()
    assert (result["exit"], result["first_bad"], len(result["steps"])) == (2, None, 2)
    assert re.search(r'"good" revision \w+ is bad.*\n.*"bad" revision \w+ is good', result["message"])


def test_probe_that_selects_nothing_is_wrong_input(bench):
    bench.history(PASSES, FAILS)
    result = bench.search(probe=["test_probe.py", "-k", "misspelt"])
    assert result["exit"] == 2
    assert "selects nothing" in result["message"]


def test_skips_that_hide_the_answer_leave_candidates(bench):
    commits = bench.history(PASSES, "syntax error", "import missing_dependency", FAILS)
    result = bench.search()
    assert (result["exit"], result["first_bad"], result["candidates"]) == (3, None, commits[1:])


def test_repeat_finds_a_flaky_failure_and_counts_it(bench):
    _, culprit, _ = bench.history(PASSES, FAILS, FAILS)
    bench.probe("""
        import pathlib, toy

        def test_fails_every_second_time():
            with open("runs", "a") as runs:
                runs.write("x")
            assert toy.VALUE == 1 or len(pathlib.Path("runs").read_text()) % 2
    """)
    result = bench.search("--repeat", 2)
    assert result["first_bad"] == culprit
    assert [(result[end]["failures"], result[end]["runs"]) for end in ("bad", "good")] == [(1, 2), (0, 2)]


def side_branch(bench, fork, side, *main):
    start = bench.commit(fork)
    bench.git("checkout", "-q", "-b", "release")
    bench.commit(side)
    bench.git("tag", "-a", "-m", "tag", "v1")
    bench.git("checkout", "-q", "main")
    commits = bench.history(*main)
    return [start, *commits], bench.answer("--repo", bench.repo, "--good", "v1", "--bad", "main")


def test_good_tag_on_a_side_branch(bench):
    commits, result = side_branch(bench, PASSES, PASSES, FAILS)
    assert result["first_bad"] == commits[1]


def test_fault_older_than_the_fork_blames_no_commit(bench):
    commits, result = side_branch(bench, FAILS, PASSES, FAILS)
    assert (result["exit"], result["first_bad"]) == (3, None)
    assert f"--bad {commits[0][:9]} and an older --good" in result["message"]


def test_untestable_fork_stays_a_candidate(bench):
    commits, result = side_branch(bench, "syntax error", PASSES, FAILS)
    assert (result["first_bad"], result["candidates"]) == (None, commits)


def test_merge_of_two_good_branches_can_be_the_culprit(bench):
    bench.commit({"toy/__init__.py": "from toy import a, b\nVALUE = 1 + a.N * b.N"})
    bench.commits = [bench.commit({"toy/a.py": "N = 0", "toy/b.py": "N = 0"})]
    bench.git("checkout", "-q", "-b", "topic")
    bench.commit({"toy/b.py": "N = 1"})
    bench.git("checkout", "-q", "main")
    bench.commit({"toy/a.py": "N = 1"})
    bench.git("merge", "-q", "--no-edit", "topic")
    bench.commits.append(bench.git("rev-parse", "HEAD"))
    result = bench.search()
    assert (result["first_bad"], result["files"]) == (bench.commits[-1], ["toy/b.py"])


def test_shallow_clone_works_within_its_depth_and_says_what_to_do_beyond(bench):
    commits = bench.history(PASSES, PASSES, PASSES, FAILS)
    bench.git("tag", "first", commits[0])
    clone = bench.top / "shallow"
    bench.git("clone", "-q", "--depth=2", bench.repo.as_uri(), str(clone))

    def search_from(good):
        return bench.bisect("--repo", clone, "--good", good, "--bad", "HEAD")

    assert commits[-1] in search_from("HEAD~1").stdout
    absent = search_from("first")
    bench.git("-C", str(clone), "fetch", "-q", "--depth=1", "origin", "tag", "first")
    for done in (absent, search_from("first")):
        assert done.returncode == 2
        assert "fetch --unshallow" in done.stderr


def test_git_bisect_run_drives_the_single_step(bench):
    commits = bench.history(PASSES, "syntax error", PASSES, FAILS, FAILS)
    bench.git("bisect", "start", commits[-1], commits[0])
    bench.git("bisect", "run", *bench.command("--step", probe=[str(bench.work / "test_probe.py")]))
    assert bench.git("rev-parse", "refs/bisect/bad") == commits[3]


def test_config_is_checked_at_each_commit(bench):
    _, culprit, _ = bench.history(PASSES, FAILS, FAILS)
    stand_in = """
        import json, sys, toy
        print("progress", file=sys.stderr)
        print(json.dumps({"stages": [{"verdict": "failed", "cause": " ".join(sys.argv[3:])}]}))
        sys.exit(toy.VALUE - 1)
    """
    write(bench.work, {"harness/__init__.py": "", "harness/__main__.py": stand_in, "train.yaml": ""})
    python, *words = bench.command(*bench.ends(), "--config", "train.yaml", "--world-size", 4, probe=[])

    done = bench.run(python, "-I", *words)  # so that only the probe finds the stand-in for check

    assert f"First bad commit: {culprit}" in done.stdout
    assert "  --subject composer --world-size 4 --json\n" in done.stdout
