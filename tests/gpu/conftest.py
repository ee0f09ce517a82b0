"""What only a GPU can show. `pytest --device cuda` runs these, and nothing else collects them."""


def pytest_ignore_collect(config):
    return config.getoption("device") != "cuda" or None
