"""GBNF allows the texts that it does in llama.cpp, where a rule may end at any character."""

import itertools
import random

import pytest
import regex

from enginebox.runtime import RequestError
from enginebox.runtime.bundle.bundle import Bundle
from enginebox.runtime.grammar.builder import MAX_OPTIONAL_PROPERTIES, Grammar
from enginebox.runtime.grammar.gbnf import lexemes, syntax
from enginebox.runtime.grammar.gbnf.lark import to_lark
from enginebox.runtime.grammar.matcher import GrammarCompiler
from enginebox.runtime.text.tokenizer import Tokenizer

pytest.importorskip("llguidance")


@pytest.fixture(scope="module")
def language(tiny_llama):
    bundle = Bundle.read(tiny_llama.bundle)
    tokenizer, compiler = Tokenizer(bundle), GrammarCompiler(bundle)

    def compile_demand(**demand):
        builder = Grammar("structured_outputs", tokenizer)
        start = compiler.compile(builder.finish(builder.structured(demand)))

        def allows(text):
            matcher = start.copy()
            for token in [*tokenizer.encode(text, False), bundle.manifest.generation.eos_token_ids[0]]:
                if not matcher.allowed_tokens()[token // 8] >> token % 8 & 1:
                    return False
                matcher.advance(token)
            return True

        return allows

    return compile_demand


@pytest.mark.parametrize(
    ("grammar", "allowed", "forbidden"),
    [
        ('root ::= text "."\ntext ::= [A-Za-z. ]+', ["..", "St. Ives."], [".", "a"]),
        ('root ::= text "." root?\ntext ::= [a-z.]+', ["a.b.", ".."], ["a.b"]),
        ('root ::= "ab" root | "a" "bc"', ["abc", "ababc"], ["ab"]),
        ('root ::= [é]+ "è" root?', ["éè", "ééèéè"], ["è"]),
        ("root ::= . .", ["\n🦜"], ["a"]),
        (r'root ::= "\x41\u00e9\U0001F99C\[\]\-\t/"', ["Aé🦜[]-\t/"], [""]),
        (r"root ::= [a&&b~~^/\-\]x-]+", ["a&b~^/-]x"], ["c"]),
        ('root ::= "a"{2}{ 1, 2 } "b"{0} "c"+? []', ["aa", "aaaacc"], ["aaa", "aab"]),
        (
            'root ::= start Start a-b aB\nstart ::= "1"\nStart ::= "2"\na-b ::= "3"\naB ::= 4\n4 ::= |',
            ["123"],
            [],
        ),
        ('\ufeff# A comment\r\nroot ::= ( # another\r\n "a" |\r\n "#" )\r\n', ["a", "#"], [""]),
        ('root ::= !<|turn|>* <|turn|> "a"', ["Any text<|turn|>a"], ["Any text", "<|turn|>b"]),
    ],
)
def test_grammars(language, grammar, allowed, forbidden):
    assert list(filter(language(grammar=grammar), allowed + forbidden)) == allowed


def random_expression(rng, depth):
    """As GBNF, and as a pattern for the regex package, which backtracks and can recurse."""
    if depth == 0:
        text = rng.choice(["a", "b", "ab", "aba", "ba"])
        return rng.choice([(f'"{text}"', text), ("[ab]", "[ab]"), ('"b" root', "b(?R)")])
    (one, first), (other, second) = (
        random_expression(rng, depth - 1),
        random_expression(rng, rng.randrange(depth)),
    )
    repeat, joint = rng.choice(["", "", "*", "+", "?", "{2}", "{1,2}"]), rng.choice(["", "", "|"])
    return f"({one} {joint} {other}){repeat}", f"(?:{first}{joint}{second}){repeat}"


@pytest.mark.parametrize("has_analysis", [True, False])
def test_random_grammars_allow_what_backtracking_does(language, monkeypatch, has_analysis):
    if not has_analysis:
        monkeypatch.setattr(lexemes, "_MAX_STEPS", 0)
    rng = random.Random(0)
    texts = ["".join(letters) for size in range(6) for letters in itertools.product("ab", repeat=size)]
    for _ in range(60):
        grammar, pattern = random_expression(rng, 3)
        expected = [text for text in texts if regex.fullmatch(f"{pattern}|aa", text)]
        assert list(filter(language(grammar=f'root ::= {grammar} | "aa"'), texts)) == expected, grammar


def test_a_rule_that_cannot_swallow_its_neighbour_stays_one_lexeme():
    rules = syntax.parse('root ::= "[" (text | root)* "]"\ntext ::= "<" [^>]* ">"', lambda _: None)
    lines = to_lark(rules, []).splitlines()
    assert [line[0] for line in lines if line.endswith("{0,}")] == ["r", "L"]


@pytest.mark.parametrize(
    ("grammar", "said"),
    [
        ('root ::= "a"\n  | "b"', "line 2, column 3: expected a rule"),
        ("root ::= missing", "missing is not defined"),
        ('main ::= "a"', "no rule named root"),
        (r"root ::= [\d]", "no escape"),
        ('root ::= "a', "not closed"),
        ('root ::= "a"{3,2}', "wrong order"),
        ("root ::= <nothing>", "not one token"),
        pytest.param("root ::= " + "(" * 300, "256 levels", id="deep"),
        pytest.param("root ::= " + "." * 40_000, "limit is 30000", id="long"),
        pytest.param('root ::= "a" root | "' + "a" * 70_000 + '"', "is 60000", id="ambiguous"),
    ],
)
def test_a_wrong_grammar_is_refused(language, grammar, said):
    with pytest.raises(RequestError, match=said):
        language(grammar=grammar)


def test_a_wide_schema_works_up_to_a_stated_limit(language):
    def schema(width):
        properties = {f"p{index}": {"type": "string"} for index in range(width)}
        return {"type": "object", "properties": properties, "additionalProperties": False}

    assert language(json=schema(MAX_OPTIONAL_PROPERTIES))('{"p1": "a", "p1999": "b"}')
    with pytest.raises(RequestError, match="2001 optional properties"):
        language(json=schema(MAX_OPTIONAL_PROPERTIES + 1))


def test_a_long_chain_of_references_does_not_overflow_the_stack(language):
    chain = {str(index): {"items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(5000)}
    assert language(json={"$ref": "#/$defs/0", "$defs": {**chain, "5000": {}}})("[[]]")
