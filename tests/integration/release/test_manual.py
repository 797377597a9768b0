"""The manual's links lead somewhere, and the commands of its tutorial and guides work.

In docs/getting-started.md and docs/guides/, a code block shows whether it is run:

- A block marked `sh` is run, and must exit with status 0.
- A block marked `bash` is not run. Its first line is a comment that says what it needs, such
  as a GPU or a cluster.
- A block whose first line is `# Save as NAME` is written to that file, for later blocks to use.
- A block marked `text` shows the output of the last `sh` block before it.

The blocks of a page run in order, each in a new shell. They share one temporary folder, which has
links to the checkout's tests/ and examples/. Output is not compared in full, since figures and
layout may change. Instead, KEY_LINES lists the text that must be both on the page and printed.
"""

import os
import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import pytest

from programs import ROOT, execute

DOCS = ROOT / "docs"
GUIDES = sorted(f"guides/{path.name}" for path in (DOCS / "guides").glob("*.md"))
PAGES = ["getting-started.md", *GUIDES]
# The commands of the first need a cluster, and the examples of the second are in Python.
MAY_HAVE_NO_COMMANDS = {"guides/cluster.md", "guides/notebooks.md"}

KEY_LINES = {
    "getting-started.md": [
        "Rank 11 (node1, GPU 3) is 15.0 ms late in each step",
        "Ranks 8-10,24-27 are late only because they wait for it",
        "compute and host",
        "Rank 2 (vm, GPU 0) is 118 ms late in each step",
        "The calls came late, so look at the host",
    ],
    "guides/slow-job.md": [
        "Ranks 4-5 (vm) are 1.19 ms late in each step",
        "4 6.1 0.1",
        "Ranks pause at different times",
        "Stage 3 of the pipeline (ranks 3,7) works 1.77 ms longer",
        "The whole job is 1.42 ms (23%) slower in each step",
        "compute and host 5.74 ms 7.14 ms +24.5% slower",
        "Rank 2 waits 46.8 ms for the network",
    ],
    "guides/hung-job.md": [
        'rank 2 (vm, GPU 0) never called AllGather #5 on "r2-3"',
        "rank 2 (vm, GPU 0) called AllReduce of 1 element",
        "rank 2 waits to receive from rank 3, and rank 3 waits to receive from rank 2",
        "Rank 2 (vm, GPU 0) failed first",
        "rank 0 waits to send to rank 1, and rank 1 waits to send to rank 0",
    ],
    "guides/ci.md": [
        "Rank 2 (vm, GPU 0) called AllReduce of 32,768 elements",
        "The gate failed: something is over 10% slower",
        "exit status 1",
    ],
    "guides/serving.md": [
        "AllReduce 65536 6400 0",
        "the job cannot be cleared: no times of different ranks could be compared",
        "rank 1 (vm, GPU 0) never called AllReduce #71",
    ],
    "guides/what-ifs.md": [
        "3 steps in 4.92 s, 1.64 s each",
        "2 interleaved 32 4.67 s 1.56 s -5.1%",
        "200Gb/s 32 4.96 s 1.65 s -7.2%",
        "70.6 ms +54.4% 53.7% uplink",
        "Simulated with ranks 4-5 on time: 1.06 s (-18.5%)",
        "Simulated with 1 fault (straggler): 1.44 s (+17.0%)",
        "4 32 1.23 s 6.14 ms +2.5%",
    ],
}

CODE_BLOCK = re.compile(r"^ *```(?P<language>\w*)\n(?P<text>.*?)^ *```$", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"(`+).+?\1", re.DOTALL)
HEADING = re.compile(r"^#{1,6} +(.+?)(?: +#+)? *$", re.MULTILINE)
SAVE_AS = re.compile(r"# Save as (\S+)\n")
# These match [text](target) and images, "[name]: target", and the src or href of an HTML tag.
LINKS = [
    re.compile(r"\]\(<?([^\s)>]+)"),
    re.compile(r"^ *\[[^\]^]+\]: +<?([^\s>]+)", re.MULTILINE),
    re.compile(r"""<\w[^>]*?\b(?:src|srcset|href)=["']([^"' ]+)"""),
]
URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*:|//")


@dataclass(frozen=True)
class Block:
    language: str
    text: str


def code_blocks(page):
    return [Block(*match.groups()) for match in CODE_BLOCK.finditer((DOCS / page).read_text())]


def has_commands(page):
    return any(block.language == "sh" for block in code_blocks(page))


def relative_links(markdown):
    """Return the targets of the links and images that are not in code and are not URLs."""
    prose = CODE_SPAN.sub("code", CODE_BLOCK.sub("", markdown))
    targets = [target for pattern in LINKS for target in pattern.findall(prose)]
    return [target for target in targets if not URL.match(target)]


def anchors(markdown):
    """Return the anchors that GitHub gives to the headings.

    GitHub puts a heading's text in lower case, drops its punctuation apart from `-` and `_`, and
    turns each space into `-`. A heading that is repeated gets `-1`, `-2` and so on.
    """
    found = set()
    n_seen = Counter()
    for heading in HEADING.findall(CODE_BLOCK.sub("", markdown)):
        text = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", heading)
        anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        found.add(f"{anchor}-{n_seen[anchor]}" if n_seen[anchor] else anchor)
        n_seen[anchor] += 1
    return found


def broken_links(page, paths):
    """Return the links of a page that lead to none of these paths, or to a missing heading."""
    broken = []
    for link in relative_links(page.read_text()):
        path, _, anchor = unquote(link).partition("#")
        target = Path(os.path.normpath(page.parent / path)) if path else page
        if target not in paths:
            broken.append(f"{link}: no such file")
        elif anchor and target.suffix == ".md" and anchor not in anchors(target.read_text()):
            broken.append(f"{link}: no such heading")
    return broken


def on_one_line(text):
    return " ".join(text.split())


@pytest.fixture(scope="module")
def tracked_paths():
    """The files that git tracks, and their folders. A link to any other would work only here."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    done = execute(["git", "ls-files", "-z"], cwd=ROOT)
    assert done.returncode == 0, done.stderr
    files = {ROOT / name for name in done.stdout.split("\0") if (ROOT / name).is_file()}
    return files | {folder for file in files for folder in file.parents}


def test_anchors_follow_githubs_rules():
    markdown = "# Broadcasts on 2.29\n## `peer_bytes`\n## Small /dev/shm\n## Use\n### Use\n"
    markdown += "```sh\n# A comment\n```\n"
    assert anchors(markdown) == {"broadcasts-on-229", "peer_bytes", "small-devshm", "use", "use-1"}


def test_missing_files_headings_and_images_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n[good](#top) [good](page.md#top) [good](.) [URL](https://example.com) `[code](x)`\n"
        '[bad](gone.md) [bad](#bottom) ![bad](gone.svg) <img src="gone.png">\n'
    )
    assert broken_links(page, {page, tmp_path}) == [
        "gone.md: no such file",
        "#bottom: no such heading",
        "gone.svg: no such file",
        "gone.png: no such file",
    ]


def test_every_link_and_image_leads_somewhere(tracked_paths):
    pages = sorted(path for path in tracked_paths if path.suffix == ".md")
    assert DOCS / "README.md" in pages
    broken = [
        f"{page.relative_to(ROOT)}: {problem}"
        for page in pages
        for problem in broken_links(page, tracked_paths)
    ]
    assert not broken, "\n".join(broken)


def test_the_index_lists_every_page():
    pages = {path.relative_to(DOCS).as_posix() for path in DOCS.rglob("*.md")} - {"README.md"}
    assert pages - set(relative_links((DOCS / "README.md").read_text())) == set()


@pytest.mark.parametrize("page", [page for page in PAGES if page not in MAY_HAVE_NO_COMMANDS])
def test_a_guide_has_commands_that_are_run(page):
    assert has_commands(page)


@pytest.mark.parametrize("page", PAGES)
def test_commands_that_are_not_run_say_what_they_need(page):
    for block in code_blocks(page):
        assert block.language not in ("", "shell", "console"), block.text
        if block.language == "bash":
            assert block.text.startswith("# "), block.text


@pytest.mark.parametrize("page", KEY_LINES)
def test_a_page_shows_its_key_lines(page):
    outputs = [block.text for block in code_blocks(page) if block.language == "text"]
    shown = on_one_line(" ".join(outputs))
    assert [line for line in KEY_LINES[page] if line not in shown] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if has_commands(page)])
def test_the_commands_of_a_page_work_and_print_its_key_lines(page, tmp_path):
    for name in ("tests", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    env = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PIP_NO_INDEX": "1",  # A page must not download packages into the tests' environment.
    }
    output = ""
    for block in code_blocks(page):
        if save_as := SAVE_AS.match(block.text):
            (tmp_path / save_as[1]).write_text(block.text)
        elif block.language == "sh":
            done = execute(["bash", "-euo", "pipefail", "-c", block.text], env, cwd=tmp_path)
            output = done.stdout + done.stderr
            assert done.returncode == 0, block.text + output
        elif block.language == "text":
            for line in KEY_LINES.get(page, []):
                if line in on_one_line(block.text):
                    assert line in on_one_line(output), output
