"""An option is declared once, and reaches the flag, the keyword, the profile and `resume`."""

import pytest
from support.cli import write
from support.experiments import experiment

import paceline
from paceline.errors import UsageError
from paceline.job.options import OPTIONS

IN_THE_PLAN = [name for name, declared in OPTIONS.items() if declared.plan_field]


def value_for(name):
    """Return a value that is not the option's default."""
    flag = OPTIONS[name].flag
    return not flag.name.startswith("--no-") if flag.kind is bool else 7


def planned(run, name):
    return getattr(run.files.plan(), OPTIONS[name].plan_field)


def test_every_option_is_a_flag_of_run(cli):
    flags = {name: OPTIONS[name].flag for name in IN_THE_PLAN}
    argv = [f.name if f.kind is bool else f"{f.name}=7" for f in flags.values()]
    cli("run", write("t.py", ""), "--paused", *argv)
    run = paceline.get_run("t")
    assert all(planned(run, name) == value_for(name) for name in flags)


def test_every_option_that_may_be_in_a_profile_is_taken_from_it_unless_a_keyword_is_given(cli):
    names = [name for name in IN_THE_PLAN if OPTIONS[name].in_profile]
    lines = (f"{name} = {str(value_for(name)).lower()}" for name in names)
    write("paceline.toml", "\n".join(["[profiles.default]", *lines]))
    run = paceline.submit(write("t.py", ""), paused=True, hang_timeout=9)
    expected = {**{name: value_for(name) for name in names}, "hang_timeout": 9}
    assert {name: planned(run, name) for name in names} == expected


def test_resume_takes_the_options_that_may_change_and_refuses_the_others(cli):
    run = paceline.submit(["true"], paused=True)
    names = [name for name in IN_THE_PLAN if OPTIONS[name].on_resume and name != "nproc"]
    run.resume(**{name: value_for(name) for name in names}).wait()
    assert all(planned(run, name) == value_for(name) for name in names)
    with pytest.raises(UsageError, match="there is no option 'seed'"):
        run.resume(seed=1)


def test_a_resume_takes_options_only_from_a_profile_that_it_names(cli):
    run = paceline.submit(["true"], paused=True, hang_timeout=9)
    write("paceline.toml", "[profiles.default]\nhang_timeout = 8\n[profiles.p]\nseed = 3")
    run.resume().wait()
    assert planned(run, "hang_timeout") == 9
    run.resume(profile="p").wait()
    assert planned(run, "hang_timeout") == 8 and planned(run, "seed") != 3


def test_a_config_keeps_its_own_size_and_takes_the_profiles_other_options(cli):
    write("paceline.toml", "[profiles.default]\nnproc = 3\nhang_timeout = 8")
    run = paceline.submit(experiment(), "project", paused=True)
    assert (planned(run, "nproc"), planned(run, "hang_timeout")) == (1, 8)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nproc = 2.5", "paceline.toml:2: --nproc is 2.5"),
        ("nodes = '3:1'", "paceline.toml:2: --nodes is '3:1'"),
        ("spawn = 'yes'", "paceline.toml:2: --spawn is 'yes'"),
        ("hang_timeot = 1", "paceline.toml:2: unknown key 'hang_timeot'. Did you mean 'hang_t"),
        ("nproc = '2'", "paceline.toml:2: --nproc is '2'. Give .* without quotes"),
        ("env = {A = 'b'}", "paceline.toml:2: a profile cannot hold 'env'. Give it by --env"),
        ("on = 'slurp'", "paceline.toml:2: on is 'slurp'"),
    ],
)
def test_a_wrong_option_in_a_profile_is_refused_with_its_line(line, message):
    write("paceline.toml", f"[profiles.default]\n{line}")
    with pytest.raises(UsageError, match=message):
        paceline.submit(write("t.py", ""))
