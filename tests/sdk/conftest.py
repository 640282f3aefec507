"""The official SDKs against the gateway, with every response validated.

`sdk_clients_accept_every_pairing` runs this under `agentctl exec --hosted`, and scripts the model.
"""

import anthropic
import openai
import pytest

# The `plain-` providers need no repairs, so a request in their own dialect is passed through.
PROVIDERS = [f"to-{api}" for api in ["responses", "chat", "messages", "gigachat"]]
PROVIDERS += [f"plain-{api}" for api in ["responses", "chat", "messages"]]


@pytest.fixture(params=PROVIDERS)
def model(request: pytest.FixtureRequest) -> str:
    return f"{request.param}/m"


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request: pytest.FixtureRequest) -> bool:
    return bool(request.param)


@pytest.fixture(scope="session")
def client() -> openai.OpenAI:
    return openai.OpenAI(max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="session")
def claude() -> anthropic.Anthropic:
    return anthropic.Anthropic(max_retries=0, _strict_response_validation=True)
