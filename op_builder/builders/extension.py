"""A builder in the shape that `setup(ext_modules=...)` takes."""

from __future__ import annotations

import setuptools

from op_builder.builders import describe


class OpExtension(setuptools.Extension):
    def __init__(self, builder: describe.Builder) -> None:
        # Only op_builder.BuildExtension can build this. Any other command stops at a source that says so.
        super().__init__(builder.absolute_name() or describe.name_of(builder), ["use-op_builder.BuildExtension"])
        self.builder = builder
