"""Every `unsupported` error is a whole sentence, followed by what to do instead."""

import ast
import re

import pytest

from tests.support.docs import ROOT

SOURCES = ("engine", "flight_server", "clients/python", "clients/tools")
VERBS = "is|are|was|has|have|does|can|cannot|could|would|must|needs?|takes|supports"
ADVICE = (
    "add|alter|begin|build|call|cast|change|check|choose|commit|compact|connect|copy|create|declare"
    "|delete|drop|give|insert|install|keep|leave|list|load|move|name|open|partition|read|remove"
    "|rename|roll|run|select|send|set|store|upgrade|upsert|use|wait|write"
)
FORM = re.compile(rf".*\b({VERBS})\b.*; (if [^,]*, )?({ADVICE})\b.*")


def list_texts():
    """Yield each text, with `{}` for its values. A last value may be the advice itself."""
    for path in sorted(path for folder in SOURCES for path in (ROOT / folder).rglob("*.py")):
        if "UnsupportedError" not in (source := path.read_text()):
            continue
        for call in ast.walk(ast.parse(source)):
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("UnsupportedError"):
                parts = getattr(call.args[0], "values", call.args)
                text = "".join(
                    one.value if isinstance(one, ast.Constant) else "{}" for one in parts
                )
                yield f"{path.relative_to(ROOT)}:{call.lineno}", re.sub(r"; \{}$", "; use", text)


def test_each_says_what_is_not_supported_and_what_to_do():
    texts = dict(list_texts())
    assert len(texts) > 50
    assert {place: text for place, text in texts.items() if not FORM.fullmatch(text)} == {}


@pytest.mark.parametrize(
    "text", ["{}", "INSERT with {}", "{} is not supported", "USING {}; use hudi", "it is so; it is"]
)
def test_a_fragment_does_not_pass(text):
    assert not FORM.fullmatch(text)
