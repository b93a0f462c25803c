import os

import pytest

from op_builder.accelerator import runtime
from op_builder.store import manifest

needs_light_headers = pytest.mark.skipif(runtime.numbers(runtime.torch_minor()) < (2, 11), reason="needs torch 2.11")


def light_facts(module):
    return manifest.read(os.path.dirname(module.__file__)).manifest.optional.get("light_headers")


def built_on_light_headers(module):
    return light_facts(module) == {"served": True}
