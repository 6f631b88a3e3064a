"""The manual names nothing that does not exist, and leaves out nothing that does."""

import inspect
import re
import shlex
from importlib.util import find_spec

import click
import pytest

import shardkv
from shardkv_cli.main import main
from tests.docs.manual import MAINTAINERS_PAGES, PAGES, ROOT, commands, is_synopsis, prose, text


def subcommands(command):
    if not isinstance(command, click.Group):
        return {}
    context = click.Context(command)
    return {name: command.get_command(context, name) for name in command.list_commands(context)}


def leaves(command=main, path=()):
    for name, child in subcommands(command).items():
        yield from leaves(child, (*path, name)) if subcommands(child) else [(*path, name)]


def calls(line):
    """The words after each `shardkv`. In `local ps | add`, the bar parts two subcommands."""
    for call in re.findall(r"(?:^|[ (])shardkv ((?:(?! shardkv ).)*)", line):
        first, *others = re.split(r" \| (?!-)", call.split(" > ")[0].rstrip("| "))
        words = shlex.split(first)
        yield words
        if subcommands(subcommands(main).get(words[0])):
            yield from ([words[0], *shlex.split(other)] for other in others)


def check(words, *, whole):
    """A whole command goes through its parser. Of any other, the names and flags must exist."""
    command, words = main, list(words)
    while (children := subcommands(command)) and words and not words[0].startswith("-"):
        if (name := words.pop(0)) == "COMMAND":
            return
        assert name in children, f"no command {name}"
        command = children[name]
    flags = {"--help", *(flag for param in command.params for flag in param.opts)}
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(words))) <= flags, words
    if whole:
        # click makes a command's help option once, from the settings of its first context.
        root = click.Context(main, **main.context_settings)
        command.make_context(command.name, words, parent=root).close()


@pytest.mark.parametrize("page", PAGES)
def test_commands_exist(page):
    for line in commands(page):
        whole = not is_synopsis(line) and line not in " ".join(prose(page).split())
        if "_SHARDKV_COMPLETE" not in line:
            for words in calls(line):
                check(words, whole=whole)
        for target in re.findall(r"^make ([\w-]+)", line):
            assert f"\n{target}:" in text("Makefile")
        for module in re.findall(r"python -m ([\w.]+)", line):
            assert find_spec(module), module
        for path in re.findall(r"\b(?:tests|deploy)/[\w./-]+\.(?:py|yaml|sh)\b", line):
            assert (ROOT / path).exists()


@pytest.mark.parametrize(
    "line",
    [
        "shardkv statu",
        "docker compose exec node1 shardkv status --wach",
        "shardkv local ps | ad [--zone Z]",
        "shardkv local ps | add [--zome Z]",
        "shardkv export users | shardkv import users",
        "shardkv up --nodes many",
    ],
)
def test_a_wrong_command_is_caught(line):
    with pytest.raises((AssertionError, click.UsageError)):
        for words in calls(line):
            check(words, whole=not is_synopsis(line))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose(page)):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", sorted(set(PAGES) - MAINTAINERS_PAGES))
def test_users_are_not_sent_to_the_source(page):
    assert re.findall(r"\]\((?!https?:)[^)]*\.py\b|(?<![\w-])tests/[\w/.]*", text(page)) == []


@pytest.mark.parametrize("page", PAGES)
def test_it_is_never_installed_by_name(page):
    """The name is not ours on PyPI, so that would fetch nothing, or a stranger's code."""
    by_name = r"""\b(?:install|add)(?:\s+-\S+)*\s+['"]?shardkv(?![\w/.-])"""
    assert re.findall(rf"\b(?:pipx?|uv|poetry) (?:\w+ )?{by_name}", text(page)) == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", text("README.md"), re.MULTILINE)
    assert sorted([*listed, "README.md"]) == PAGES


def test_every_command_is_described():
    lines = commands("docs/cli.md")
    named = [words for line in lines for words in calls(line)] + [line.split() for line in lines]
    described = {tuple(words[:length]) for words in named for length in (1, 2)}
    assert set(leaves()) - described == set()


def test_every_method_and_error_is_described():
    classes = [shardkv.Database, shardkv.Table, shardkv.aio.Database, shardkv.aio.Table]
    names = {name for each in classes for name, _ in inspect.getmembers(each, inspect.isfunction)}
    errors = inspect.getmembers(shardkv, inspect.isclass)
    names |= {name for name, each in errors if issubclass(each, shardkv.Error)}
    described = set(re.findall(r"[`.](\w+)(?=[`(])", text("docs/python.md")))
    assert {name for name in names if not name.startswith("_")} - described == set()
