"""Requests generated from our own OpenAPI document, valid and not, get the replies that it describes, and no 5xx."""

import subprocess
import sys

import pytest

from support.command import serving_models

pytest.importorskip("schemathesis")

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]


def test_generated_requests_get_documented_replies_and_no_server_error(
    tiny_bundle, tiny_retrievers, tmp_path
):
    with serving_models(
        m=tiny_bundle, embed=tiny_retrievers.embedder, rerank=tiny_retrievers.reranker
    ) as server:
        options = {
            "--checks": ",".join(CHECKS),
            "--phases": "examples,fuzzing",
            "--mode": "all",
            "--max-examples": "25",
            "--seed": "1",
            "--suppress-health-check": "all",
            "--request-timeout": "60",
        }
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += [word for option in options.items() for word in option]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0 and "generated" in result.stdout, result.stdout + result.stderr
        assert "Traceback" not in server.log
        # Few random requests are valid. The document's examples make sure that real replies were checked too.
        for route in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"):
            assert server.log.count(f"POST {route} 200") >= 2
        for route in ("/v1/embeddings", "/score", "/v1/rerank"):
            assert f"POST {route} 200" in server.log
