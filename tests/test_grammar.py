"""Constrained output. A random model only follows a grammar because it must."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.harness import Server, chatml

SCHEMA = {
    "type": "object",
    "properties": {
        "a_rather_long_key_name": {"type": "integer", "minimum": 3, "maximum": 99},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 4}, "maxItems": 2},
    },
    "required": ["a_rather_long_key_name", "tags"],
    "additionalProperties": False,
}
TAG = {"type": "json_schema", "json_schema": SCHEMA}


def test_schemas_hold_under_batching_seeds_and_drafting(kernels, tiny):
    def ask(server, seed):
        return server.complete("x", format=SCHEMA, temperature=1, seed=seed)

    with Server(tiny()) as drafting, Server(tiny(), no_drafting=True) as plain, ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(ask, [drafting] * 6, range(6))) + [ask(drafting, seed) for seed in (6, 7)]
        assert [text for text, _ in replies] == [ask(plain, seed)[0] for seed in range(8)]
    for text, last in replies:
        jsonschema.validate(json.loads(text), SCHEMA)
        assert last["stop_reason"] == "end_of_turn"
    assert sum(last["draft_count"] for _, last in replies)


def test_any_json(smol):
    text, _ = smol.complete(chatml('Reply with {"ok": true} and nothing else.'), format="json", num_predict=200)
    assert isinstance(json.loads(text), dict)


def test_regex_and_gbnf_files(server, tmp_path):
    assert re.fullmatch(r"\d{3}/(é|b)", server.complete("x", regex=r"\d{3}/(é|b)", temperature=1)[0])
    grammar = '# a comment\nroot ::= answer " " [0-9]{2}\nanswer ::= "oui" | "nön"\n'
    (tmp_path / "g.gbnf").write_text(grammar, encoding="utf-8-sig", newline="\r\n")
    assert re.fullmatch(r"(oui|nön) \d\d", server.runner.generate("x", grammar_file=tmp_path / "g.gbnf", temperature=1))


def test_ollamas_structural_tags(server):
    def reply(form, **options):
        lines = server.lines(Prompt="x", Format={"type": "structural_tag", "format": form}, Options=options)
        return "".join(line["content"] for line in lines)

    jsonschema.validate(json.loads(reply(TAG)), SCHEMA)
    answer = {"type": "sequence", "elements": [{"type": "const_string", "value": "</think>"}, TAG]}
    elements = [{"type": "any_text", "excludes": ["</think>"]}, {"type": "optional", "content": answer}]
    closer = server.post("/tokenize", content="</think>")["tokens"][0]
    text = reply({"type": "sequence", "elements": elements}, temperature=3, logit_bias={closer: 9})
    jsonschema.validate(json.loads(text.partition("</think>")[2]), SCHEMA)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"format": "yaml"}, "format must be"),
        ({"format": {"type": "nothing"}}, "format cannot be enforced"),
        ({"format": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"format": {"$ref": "elsewhere.json"}}, "format cannot be enforced"),
        ({"format": {"type": "structural_tag", "format": {"type": "novel"}}}, "'novel'"),
        ({"format": {"type": "structural_tag"}}, "format is malformed"),
        ({"regex": "(a"}, "regex cannot be enforced"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"grammar": 'root ::= "a"', "format": "json"}, "cannot be combined"),
    ],
    ids=str,
)
def test_bad_grammars_are_refused_before_streaming(constraint, cause, server):
    response = server.http.post("/completion", json={"prompt": "x", **constraint})
    assert response.status_code == 400
    assert cause in response.text
