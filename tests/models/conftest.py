"""Whole models against transformers. DECODED_TEST_BACKEND added the back end (default cpu)."""

import os

import pytest

import decoded

BACKEND = os.environ.get("DECODED_TEST_BACKEND", "cpu")


@pytest.fixture(scope="session")
def daemon():
    with decoded.Daemon("--backend", BACKEND) as started:
        yield started
    assert started.process.returncode == 0


@pytest.fixture
def client(daemon):
    with decoded.connect(daemon.url) as connected:
        yield connected


@pytest.fixture
def add(client):
    """Adds a model with a small pool, and removes it after the test."""
    added = []

    def add(folder, **options):
        name = f"model{len(added)}"
        options = {"pool_tokens": 2048, "pool_sequences": 8} | options
        model = client.add_model(folder, name=name, **options)
        added.append(model)
        return model

    yield add
    for model in added:
        model.remove()
