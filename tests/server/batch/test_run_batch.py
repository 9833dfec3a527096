import json
import signal
from pathlib import Path

import pytest

from enginebox.cli.commands import run_batch
from enginebox.cli.settings.fields import Settings
from enginebox.runtime import EngineboxError
from enginebox.server.batch.requests import read_requests
from enginebox.server.batch.results import LineError, Result, opened_results

from support.command import run, started, wait_for


def line(name, url="/v1/completions", **body):
    body = {"prompt": "The", "max_tokens": 3, "temperature": 0, **body}
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}).encode() + b"\n"


def rows(file):
    return [json.loads(text) for text in file.read_bytes().splitlines()]


def test_bad_lines_fail_alone_and_a_killed_run_goes_on(tiny_bundle, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    bad = [
        line("long", prompt=[5] * 9000),
        line("lost", "/v2"),
        b"{\xe9\n",
        line("0"),
        line("s", stream=True),
    ]
    good = [line(str(number), max_tokens=100, ignore_eos=True, trace=1) for number in range(40)]
    source.write_bytes(b"".join([*good, *bad]))
    command = ["run-batch", tiny_bundle, "-i", source, "-o", output, "--threads", 1, "--max-num-seqs", 1]
    with started(*command, "--max-queued-requests", 0) as (process, _):
        wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") > 1, seconds=120)
        process.send_signal(signal.SIGKILL)
    before = rows(output)
    assert len(before) < len(good)
    with output.open("ab") as file:
        file.write(b'{"id":"batch_req_12')

    result = run(*command[:-2])
    assert "40 requests were answered, and 5 failed" in result.stderr
    assert result.stderr.count("Ignored in a request: trace") == 1
    after = rows(output)
    assert all(row in after for row in before)
    assert [row["custom_id"] for row in after] == [*map(str, range(40)), "long", "lost", None, "0", "s"]
    assert len({row["response"]["body"]["choices"][0]["text"] for row in after[:40]}) == 1
    assert [row["response"]["status_code"] for row in after[40:42]] == [400, 404]
    for row, words in zip(after[42:], ["Line 43: 'utf-8'", "that of line 1 too", "cannot stream"]):
        assert row["response"] is None and words in row["error"]["message"]


def test_a_file_from_windows_has_the_same_requests(tmp_path):
    clean = line("a") + line("b")
    (tmp_path / "clean").write_bytes(clean)
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n").strip())
    (tmp_path / "wide").write_bytes(clean.decode().encode("utf-16"))
    clean, saved = (read_requests(tmp_path / name, "m") for name in ("clean", "saved"))
    assert [(each.id, each.body) for each in saved] == [(each.id, each.body) for each in clean]
    with pytest.raises(EngineboxError, match="must be UTF-8"):
        read_requests(tmp_path / "wide", "m")


@pytest.mark.parametrize(
    "content",
    [
        line("a"),
        b"notes",
        b'{"id":"batch_req_1","custom_id":"a","response":{"status_code":200,"request_id":"","body":{}},"error":null}\n',
    ],
)
def test_an_output_that_holds_something_else_is_left_alone(tmp_path, content):
    (tmp_path / "in").write_bytes(line("a"))
    (tmp_path / "out").write_bytes(content)
    requests = read_requests(tmp_path / "in", "m")
    refused = pytest.raises(EngineboxError, match="line 1 is no result")
    with refused, opened_results(tmp_path / "out", requests):
        pass
    assert (tmp_path / "out").read_bytes() == content


def test_two_runs_cannot_share_an_output(tmp_path):
    refused = pytest.raises(EngineboxError, match="Another run")
    with opened_results(tmp_path / "out", []), refused, opened_results(tmp_path / "out", []):
        pass


def test_only_settings_that_change_answers_keep_a_run_from_going_on(tmp_path):
    def shape(model=tmp_path, **settings):
        return run_batch.what_shapes_answers(Settings(model=str(model), **settings))

    assert shape() == shape(f"{tmp_path}/", max_model_len=64, threads=1, served_model_name=["m"])
    others = [shape("org/b"), shape(quantize="int8"), shape(seed=1), shape(models=[{"chat_template": "{{"}])]
    assert len({shape(), *others}) == 5


def test_the_input_cannot_be_the_output(tmp_path):
    (tmp_path / "in").write_bytes(line("a"))
    with pytest.raises(EngineboxError, match="-i and -o both name"):
        run_batch.run(Settings(model="m", input_file=f"{tmp_path}/in", output_file=f"{tmp_path}/./in"))


def test_standard_output_is_only_added_to_with_one_line_for_each_result(tmp_path):
    with (tmp_path / "log").open("a") as log:
        print("a line of the log", file=log, flush=True)
        with opened_results(Path(f"/dev/fd/{log.fileno()}"), []) as results:
            results.add(Result("batch_req_1", "a\u2028b", None, LineError("code", "message")))
            results.put_in_order()
    logged, result = (tmp_path / "log").read_text().splitlines()
    assert logged == "a line of the log" and json.loads(result)["custom_id"] == "a\u2028b"
