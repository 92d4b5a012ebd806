"""A graph as text, as a Mermaid chart and as a picture."""

import html
import reprlib

import numpy as np

from aiorun.config import Effect
from aiorun.graph.kernel import Constant, Input
from aiorun.graph.ordering import control_dependencies
from aiorun.graph.program import Node, Program

_MOST_DRAWN = 300


def _describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}" if value.ndim else str(value)
    if type(value) is slice:
        bounds = ["" if at is None else str(at) for at in (value.start, value.stop, value.step)]
        return ":".join(bounds).removesuffix(":")
    if type(value) is tuple and slice in map(type, value):
        return f"[{', '.join(map(_describe, value))}]"
    return getattr(value, "__name__", None) or reprlib.repr(value)


def _declare(source: Input) -> str:
    if source.type is object:
        return source.name
    shape = "" if source.shape is None else list(source.shape)
    return f"{source.name}: {getattr(source.type, '__name__', source.type)}{shape}"


def _names(program: Program) -> list[str]:
    """Return what each node is called where it is used. Constants are written in place."""
    names, count = [], 0
    for kernel, _, _ in program.nodes:
        if isinstance(kernel, Constant):
            names.append(_describe(kernel.value))
        elif isinstance(kernel, Input):
            names.append(kernel.name)
        else:
            names.append(f"%{(count := count + 1)}")
    return names


def _call(node: Node, names: list[str]) -> str:
    kernel, args = node.kernel, [names[index] for index in node.inputs]
    for position, keyword in enumerate(kernel.keywords, len(args) - len(kernel.keywords)):
        args[position] = f"{keyword}={args[position]}"
    if kernel.fn in ("run", "build"):  # methods of an op or a layout, which the name stands for
        del args[0]
    return f"{kernel.name}({', '.join(args)})"


def to_text(program: Program) -> str:
    names, after = _names(program), control_dependencies(program)
    lines = [f"graph {program.name}({', '.join(map(_declare, program.inputs))}):"]
    for index, node in enumerate(program.nodes):
        if isinstance(node.kernel, Input | Constant):
            continue
        remarks = []
        if node.kernel.is_async or node.kernel.effect is not Effect.PURE:
            remarks.append(node.kernel.effect.name.lower() if node.kernel.is_async else "writes")
        if waits := sorted(set(after[index]) - set(node.inputs)):
            remarks.append("after " + " ".join(names[wait] for wait in waits))
        comment = f"  # {', '.join(remarks)}" if remarks else ""
        lines.append(f"    {names[index]} = {_call(node, names)}{comment}")
    return "\n".join([*lines, f"    return {names[program.output]}"])


def _chart(program: Program) -> tuple[dict[int, str], list[tuple[int, int, bool]]]:
    """Return the boxes' labels, and the arrows as (from, to, carries data)."""
    after = control_dependencies(program)
    labels = {
        index: _declare(kernel) if isinstance(kernel, Input) else kernel.name
        for index, (kernel, _, _) in enumerate(program.nodes)
        if not isinstance(kernel, Constant)
    }
    arrows = [
        (source, index, source in program.nodes[index].inputs)
        for index in labels
        for source in sorted({*program.nodes[index].inputs, *after[index]})
        if source in labels
    ]
    if program.output in labels:
        labels[len(program.nodes)] = "return"
        arrows.append((program.output, len(program.nodes), True))
    return labels, arrows


def to_mermaid(program: Program) -> str:
    labels, arrows = _chart(program)
    lines = [f'n{index}["{html.escape(label)}"]' for index, label in labels.items()]
    lines += [f"n{start} {'-->' if data else '-.->'} n{end}" for start, end, data in arrows]
    return "\n    ".join(["flowchart TD", *lines])


def to_svg(program: Program) -> str | None:
    """Draw each node a row below the lowest that it waits for. None if there are too many."""
    if program.node_count > _MOST_DRAWN:
        return None
    labels, arrows = _chart(program)
    row = dict.fromkeys(labels, 0)
    for start, end, _ in arrows:
        row[end] = max(row[end], row[start] + 1)
    widths: dict[int, int] = {}
    left = {}
    for index, label in labels.items():
        left[index] = widths.get(row[index], 0)
        widths[row[index]] = left[index] + 8 * len(label) + 36
    width = max(widths.values(), default=0)
    x = {i: left[i] + 4 * len(labels[i]) + 18 + (width - widths[row[i]]) // 2 for i in labels}
    y = {index: 16 + 56 * row[index] for index in labels}
    shapes = []
    for start, end, data in arrows:
        bend = (x[start] + x[end]) // 2 + min(30 * (row[end] - row[start] - 1), 120)
        shapes.append(
            f'<path d="M{x[start]} {y[start] + 13} Q{bend} {(y[start] + y[end]) // 2} {x[end]} '
            f'{y[end] - 13}" fill="none" stroke="#888" stroke-dasharray="{0 if data else 4}"/>'
        )
    for index, label in labels.items():
        half = 4 * len(label) + 10
        shapes.append(
            f'<rect x="{x[index] - half}" y="{y[index] - 13}" width="{2 * half}" height="26" '
            f'rx="6" fill="#eef3fb" stroke="#567"/><text x="{x[index]}" y="{y[index] + 4}" '
            f'text-anchor="middle">{html.escape(label)}</text>'
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width + 60}" height="{56 * len(widths)}" '
        f'font-family="monospace" font-size="13">{"".join(shapes)}</svg>'
    )
