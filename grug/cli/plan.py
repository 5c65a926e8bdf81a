"""`grug plan`: what would run, and why."""

import json
import shlex
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from grug.cli.arguments import Arguments, resolve
from grug.cli.printing import show, show_json, warn
from grug.cli.trainer_plan import describe_trainer
from grug.config.env import variables
from grug.config.env.layers import Part
from grug.config.env.passwords import mask_passwords
from grug.config.env.placeholders import config_values
from grug.config.groups.selection import Selector, selectors
from grug.config.groups.settings import is_variable
from grug.config.resolved import Resolved
from grug.config.schema import alerts_of, workers_of
from grug.config.tree import DEFAULT
from grug.config.units import size
from grug.errors import EXIT_FINISHED, ConfigError
from grug.planning.diff import written_config
from grug.planning.oversights import oversights
from grug.planning.pinned import pinned_warning
from grug.planning.plan import Plan, WorkerPlan, materialize, plan, planned_parts
from grug.planning.sizes import Size
from grug.planning.unused import unused_settings, unused_warning
from grug.text import columns, count, ranks_text

if TYPE_CHECKING:
    from grug.fit.verdict import Fit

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
    for warning in [*oversights(planned.resolved), *_pinned_warnings(planned)]:
        warn(warning)
    if unset := [
        name for name in alerts_of(planned.resolved.config).url_from if name not in planned.resolved.alert_urls
    ]:
        warn(f"alerts.url_from names {', '.join(unset)}, which this shell lacks. A launch needs each one exported.")
    trainer, trainer_lines = describe_trainer(planned.resolved)
    fits: dict[int, Fit] = {}
    if "--fit" in arguments.flags:
        from grug.fit.verdict import check_fit

        fits = {each.nodes: check_fit(planned, each.nodes) for each in planned.sizes}
    # Only the full size decides the exit code, since the run can do without a smaller one.
    fit = fits.get(planned.resolved.config.cluster.nodes)
    if "--json" in arguments.flags:
        with_fits = {"fit": fit.to_json(), "sizes": [_with_fit(s, fits[s.nodes]) for s in planned.sizes]} if fit else {}
        show_json(planned.to_json() | {"trainer": trainer} | with_fits)
    else:
        show(
            "\n".join(
                [render(planned, trainer_lines), *(["", *fit.lines()] if fit else []), *_size_lines(planned, fits)]
            )
        )
    if fit and fit.problem:
        # Flush first, so that the error comes after the plan when both streams go to one file.
        sys.stdout.flush()
        raise ConfigError(fit.problem)
    return EXIT_FINISHED


def _pinned_warnings(planned: Plan) -> Iterable[str]:
    kinds = {worker.seat.groups: worker for worker in planned.workers}.values()
    return filter(None, dict.fromkeys(pinned_warning(planned.resolved, each.env, each.parts) for each in kinds))


def render(planned: Plan, trainer_lines: Iterable[str] = ()) -> str:
    """What the workers share is shown once, and so is each group. What differs is shown for the first and the last."""
    resolved = planned.resolved
    first, last = (materialize(resolved, replace(planned.workers[end].seat, groups=()), {}) for end in (0, -1))
    config, cluster = resolved.config, resolved.config.cluster
    nodes = count(cluster.nodes, f"{cluster.accelerator} node")
    spares = f", and {count(planned.spare_nodes, 'spare node')}" if planned.spare_nodes else ""
    lines = [
        f"{count(cluster.world_size, 'worker')} on {nodes}, mesh {_mesh(resolved.mesh)}{spares}",
        f"Run {_visible(config.run.name)} in {_visible(str(config.run.dir))}, on the {cluster.backend} backend",
    ]
    if model := planned.model:
        lines.append(f"Built-in trainer: {model['parameters']:,} parameters, {model['active_parameters']:,} active")
        lines += trainer_lines
    elif first.command == last.command:
        lines.append(f"Command: {_command(first)}")
    else:
        lines += [f"Command of rank {w.seat.rank}: {_command(w)}" for w in (first, last)]

    shown = config_values(written_config(resolved, type(config)), "")
    hidden = ["env.", "run.command", *(f"workers.{name}." for name in workers_of(config))]
    if config.run.command:
        hidden.append("trainer.")
    settings = [
        (key, _visible(shown[key]), origin)
        for key, origin in resolved.origins.items()
        if origin != DEFAULT and not key.startswith(tuple(hidden))
    ]
    if settings:
        lines += ["", "Settings, apart from defaults", *_table(settings)]

    rows = []
    for name in sorted(first.parts):
        for index, (part, other) in enumerate(zip(first.parts[name], last.parts[name], strict=True)):
            text = _part_text(part)
            if other.text != part.text:
                text = f"{text} (rank 0) ... {_visible(other.text)} (rank {last.seat.rank})"
            rows.append(("" if index else name, text, _origin(part)))
    lines += ["", "Environment of each worker, besides its node's own and GRUG_RANK and the like", *_table(rows)]
    for name, selector in selectors(config).items():
        lines += ["", _group_heading(resolved, name, selector), *_table(_group_rows(resolved, name))]
    return "\n".join([*lines, "", *planned.host_memory.lines()])


def _group_heading(resolved: Resolved, name: str, selector: Selector) -> str:
    ranks, cluster = selector.places(resolved.config.cluster), resolved.config.cluster
    if not ranks:
        who = "no worker"
    elif selector.hosts is None:
        who = f"{count(len(ranks), 'worker')}, {ranks_text(ranks)}"
    else:
        among = "" if len(ranks) == cluster.world_size else f" of {ranks_text(ranks)}"
        who = f"the workers{among} that are placed on {', '.join(selector.hosts)}"
    origins = (resolved.origins[f"workers.{name}.{key}"] for key in ("ranks", "nodes", "hosts"))
    return f"Group {name}: {who}  ({', '.join(dict.fromkeys(each for each in origins if each != DEFAULT)) or DEFAULT})"


def _group_rows(resolved: Resolved, name: str) -> list[tuple[str, str, str]]:
    """Each value that the group gives, or what has beaten it."""
    own = [setting for setting in resolved.environment if setting.group == name]
    rows = []
    for variable, parts in sorted(planned_parts(resolved, (name,)).items()):
        texts = [setting.value for setting in own if setting.name == variable]
        keys = {piece.key for text in texts for piece in variables.split(variable, text or "")}
        shown = [part for part in parts if part.key in keys or None in texts or (texts and part.value is None)]
        rows += [("" if index else variable, _part_text(part), _origin(part)) for index, part in enumerate(shown)]
    others = {setting.name: setting for setting in own if not is_variable(setting.name)}
    return rows + [(key, _visible(str(setting.value)), setting.origin) for key, setting in others.items()]


def _part_text(part: Part) -> str:
    return "(removed)" if part.value is None else _visible(part.text)


def _with_fit(gang: Size, fit: "Fit") -> dict[str, Any]:
    return gang.to_json() | {"fit": fit.to_json(), "fits": fit.fits and gang.fits}


def _size_lines(planned: Plan, fits: Mapping[int, "Fit"]) -> list[str]:
    sizes = planned.sizes
    if len(sizes) == 1:
        return []
    rows = [_size_row(each, fits.get(each.nodes)) for each in sizes]
    table = columns([list(rows[0]), *(list(row.values()) for row in rows)])
    return ["", "Sizes that the run could take, down to cluster.min_nodes", *(f"  {line}" for line in table)]


def _size_row(gang: Size, fit: "Fit | None") -> dict[str, str]:
    """The cells by their headings."""
    resolved, host = gang.resolved, gang.host_memory
    row = {"nodes": str(gang.nodes), "workers": str(resolved.config.cluster.world_size), "mesh": _mesh(resolved.mesh)}
    if gang.padded_rows is not None:
        row["padded rows"] = str(gang.padded_rows)
    row["host memory"] = "unknown" if host.peak is None else size(host.peak)
    short = ["host"] if gang.fits is False else []
    if fit is not None:
        row["device memory"] = size(fit.device_bytes)
        short += [] if fit.fits else ["device"]
    if short:
        return row | {"fits": f"no: too little {' and '.join(short)} memory"}
    return row | {"fits": "yes" if gang.fits else "unknown"}


def _mesh(mesh: Mapping[str, int]) -> str:
    return " ".join(f"{axis}={devices}" for axis, devices in mesh.items())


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
