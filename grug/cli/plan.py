"""`grug plan`: what would run, and why."""

import json
import shlex
import sys

from grug.cli.arguments import Arguments, resolve
from grug.cli.printing import show, show_json, warn
from grug.config.env.layers import Part
from grug.config.env.passwords import mask_passwords
from grug.config.env.placeholders import config_values
from grug.config.tree import DEFAULT
from grug.errors import EXIT_FINISHED, ConfigError
from grug.planning.plan import Plan, WorkerPlan, plan
from grug.planning.unused import unused_settings, unused_warning
from grug.text import count

# A longer value does not widen its column, which would push every origin off the screen.
_WIDEST_ALIGNED = 48


def plan_command(arguments: Arguments) -> int:
    if "--diff" in arguments.flags:
        if "--fit" in arguments.flags:
            raise ConfigError("--fit and --diff do not go together. Use one at a time.")
        from grug.cli import diff

        diff.show_diff(arguments, arguments.flags["--diff"])
        return EXIT_FINISHED
    planned = plan(resolve(arguments))
    if problem := planned.host_memory.problem:
        warn(problem)
    if keys := unused_settings(planned.resolved):
        warn(unused_warning(keys))
    fit = None
    if "--fit" in arguments.flags:
        from grug.fit.verdict import check_fit

        fit = check_fit(planned)
    if "--json" in arguments.flags:
        show_json(planned.to_json() | ({"fit": fit.to_json()} if fit else {}))
    else:
        show("\n".join([render(planned), *(["", *fit.lines()] if fit else [])]))
    if fit and fit.problem:
        # Flush first, so that the error comes after the plan when both streams go to one file.
        sys.stdout.flush()
        raise ConfigError(fit.problem)
    return EXIT_FINISHED


def render(planned: Plan) -> str:
    """What the workers share is shown once, and what differs is shown for the first and the last."""
    resolved, first, last = planned.resolved, planned.workers[0], planned.workers[-1]
    config, cluster = resolved.config, resolved.config.cluster
    mesh = " ".join(f"{axis}={size}" for axis, size in resolved.mesh.items())
    nodes = count(cluster.nodes, f"{cluster.accelerator} node")
    lines = [
        f"{count(cluster.world_size, 'worker')} on {nodes}, mesh {mesh}",
        f"Run {_visible(config.run.name)} in {_visible(str(config.run.dir))}, on the {cluster.backend} backend",
    ]
    if model := planned.model:
        lines.append(f"Built-in trainer: {model['parameters']:,} parameters, {model['active_parameters']:,} active")
    elif first.command == last.command:
        lines.append(f"Command: {_command(first)}")
    else:
        lines += [f"Command of rank {w.seat.rank}: {_command(w)}" for w in (first, last)]

    shown = config_values(mask_passwords(resolved.plain_config()), "")
    hidden = ("env.", "run.command", "trainer.") if config.run.command else ("env.", "run.command")
    settings = [
        (key, _visible(shown[key]), origin)
        for key, origin in resolved.origins.items()
        if origin != DEFAULT and not key.startswith(hidden)
    ]
    if settings:
        lines += ["", "Settings, apart from defaults", *_table(settings)]

    rows = []
    for name in sorted(first.parts):
        for index, (part, other) in enumerate(zip(first.parts[name], last.parts[name], strict=True)):
            text = "(removed)" if part.value is None else _visible(part.text)
            if other.text != part.text:
                text = f"{text} (rank 0) ... {_visible(other.text)} (rank {last.seat.rank})"
            rows.append(("" if index else name, text, _origin(part)))
    lines += ["", "Environment of each worker, besides its node's own and GRUG_RANK and the like", *_table(rows)]
    return "\n".join([*lines, "", *planned.host_memory.lines()])


def _command(worker: WorkerPlan) -> str:
    return shlex.join(map(mask_passwords, worker.command or ()))


def _visible(text: str) -> str:
    """Quotes text that a reader could not see as it is: empty, padded or with control characters."""
    text = mask_passwords(text)
    return text if text and text.isprintable() and text == text.strip() else json.dumps(text)


def _origin(part: Part) -> str:
    weaker = "; ".join(f"{'null' if value is None else _visible(value)}, {origin}" for value, origin in part.overrode)
    return f"{part.origin} (over {weaker})" if weaker else part.origin


def _table(rows: list[tuple[str, str, str]]) -> list[str]:
    names = max((len(name) for name, _, _ in rows), default=0)
    texts = max((len(text) for _, text, _ in rows if len(text) <= _WIDEST_ALIGNED), default=0)
    return [f"  {name:{names}}  {text:{texts}}  {origin}" for name, text, origin in rows]
