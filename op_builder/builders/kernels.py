"""Kernel ops' builders, as providers of the ops in `live`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from op_builder.binding import schema
from op_builder.builders import describe, identity, specify
from op_builder.builders.describe import Builder
from op_builder.errors import OpBuilderError
from op_builder.live import registry, serving
from op_builder.live.op import Op, Provider
from op_builder.loader import process, resolve
from op_builder.spec import Spec

# The attribute of a namespace that has its builders, by op and back end, for its pickle.
_BUILDERS = "__op_builder_builders__"


def provider_of(builder: Builder, spec: Spec | None = None) -> Provider:
    """Without a spec, one is made at each device's first call."""
    known = identity.of(builder)
    source = partial(Spec._replace, spec) if spec else partial(specify.spec, builder)
    hooks = spec.hooks if spec else specify.hooks_of(builder)
    return Provider(builder._BACKEND, builder._accelerator(), known, hooks, identity.traced_code(hooks), source)


def _define(pairs: Sequence[tuple[Builder, Provider]]) -> list[Op]:
    """Put the builders' schemas in the dispatcher, in the first one's namespace. Nothing is built."""
    wanted: dict[str, tuple[schema.Signature, dict[str, Provider]]] = {}
    builders: dict[tuple[str, str], Builder] = {}
    for builder, provider in pairs:
        for signature in schema.parse(describe.texts(builder, "schemas", builder.schemas())):
            first, providers = wanted.setdefault(signature.name, (signature, {}))
            if first != signature or builders.setdefault((signature.name, provider.backend), builder) is not builder:
                other = describe.title(next(each for (name, _), each in builders.items() if name == signature.name))
                problem = "different schemas" if first != signature else f"a {provider.backend} kernel each"
                raise OpBuilderError(f"{other} and {describe.title(builder)} have {problem} for {signature.name}.")
            providers[provider.backend] = provider
    with process.lock:
        ops = registry.claim(describe.namespace_of(pairs[0][0]), list(wanted.values()))
        held = vars(resolve.torch_namespace(ops[0].namespace)).setdefault(_BUILDERS, {})
        held.update(
            {
                (op, backend): each
                for op in ops
                for (name, backend), each in builders.items()
                if name == op.signature.name
            }
        )
    return ops


def _reduced(namespace: Any, protocol: int) -> tuple[Any, ...]:
    """torch's namespaces cannot be pickled. This one defines its ops again where it arrives."""
    held = {key: builder for key, builder in vars(namespace)[_BUILDERS].items() if key[0].providers[key[1]].specify}
    fallbacks = {op.signature.name: op.fallback for op, _ in held if op.fallback}
    return lazy, (list({id(builder): builder for builder in held.values()}.values()), fallbacks or None)


def _namespace(ops: Sequence[Op]) -> Any:
    found = resolve.torch_namespace(ops[0].namespace)
    found.__reduce_ex__ = partial(_reduced, found)
    for packet in (op.dispatched.packet for op in ops):
        packet.__reduce_ex__ = lambda protocol, name=packet.__name__: (getattr, (found, name))
    return found


def load_ops(builder: Builder, spec: Spec) -> list[Op]:
    provider = provider_of(builder, spec)
    ops = _define([(copy.copy(builder), provider)])
    serving.load(ops, provider, spec)
    return ops


def load(builder: Builder, spec: Spec) -> Any:
    return _namespace(load_ops(builder, spec))


def fallback_for(fallback: object, op: str, is_only_op: bool) -> Callable[..., Any] | None:
    found = fallback.get(op) if isinstance(fallback, Mapping) else getattr(fallback, op.replace(".", "_"), None)
    if found is None and is_only_op and callable(fallback) and not isinstance(fallback, type):
        return fallback
    return found


def lazy(builders: Sequence[Builder], fallback: object) -> Any:
    # The ops keep copies, so that a builder can be changed and passed again for another variant.
    ops = _define([(frozen, provider_of(frozen)) for frozen in map(copy.copy, builders)])
    functions = [fallback_for(fallback, op.signature.name, len(ops) == 1) for op in ops]
    if fallback is not None and not any(functions):
        names = ", ".join(op.signature.name for op in ops)
        raise OpBuilderError(f"the fallback {fallback!r} has a function for none of {names}. Pass a dict by name.")
    for op, function in zip(ops, functions, strict=True):
        op.fallback = function
        op.withdraw()  # the next call looks again, so a notebook cell that is run twice sees edits
    return _namespace(ops)


def decisions(builder: Builder) -> dict[str, str]:
    """What has served each bucket of the builder's tuned op in this process."""
    ops = registry.ops_of(describe.namespace_of(builder), identity.of(builder))
    return {bucket: decision for op in ops for bucket, decision in op.decisions.items()}
