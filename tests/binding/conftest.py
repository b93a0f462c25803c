from tests.ways import way  # noqa: F401
