"""jemalloc's options, and the four that are also `allocator` settings."""

import re
from collections.abc import Iterable

from grug.config.env.variables import split
from grug.config.nearest import nearest

POLICY = {
    "background_thread": "background_thread",
    "dirty_decay_ms": "dirty_decay_ms",
    "muzzy_decay_ms": "muzzy_decay_ms",
    "narenas": "arenas",
}
"""jemalloc's name for each option, and the field of `AllocatorConfig` that is the same setting."""

# The options of jemalloc 5.3, with those that only some builds have.
_OPTIONS = """
    abort abort_conf background_thread bin_shards cache_oblivious confirm_conf dirty_decay_ms dss hpa
    hpa_dirty_mult hpa_hugification_threshold hpa_hugification_threshold_ratio hpa_hugify_delay_ms
    hpa_min_purge_interval_ms hpa_sec_batch_fill_extra hpa_sec_bytes_after_flush hpa_sec_max_alloc
    hpa_sec_max_bytes hpa_sec_nshards hpa_slab_max_alloc junk lg_extent_max_active_fit lg_prof_interval
    lg_prof_sample lg_san_uaf_align lg_tcache_flush_large_div lg_tcache_flush_small_div lg_tcache_max
    lg_tcache_nslots_mul max_background_threads metadata_thp mutex_max_spin muzzy_decay_ms narenas narenas_ratio
    oversize_threshold percpu_arena prof prof_accum prof_active prof_final prof_gdump prof_leak prof_leak_error
    prof_log prof_prefix prof_recent_alloc_max prof_stats prof_sys_thread_name prof_thread_active_init
    prof_time_resolution prof_unbias retain san_guard_large san_guard_small slab_sizes stats_interval
    stats_interval_opts stats_print stats_print_opts tcache tcache_gc_delay_bytes tcache_gc_incr_bytes tcache_max
    tcache_nslots_large tcache_nslots_small_max tcache_nslots_small_min thp trust_madvise utrace xmalloc zero
    zero_realloc
""".split()  # noqa: SIM905


def option_text(option: str, value: int | bool) -> str:
    return f"{option}:{str(value).lower()}"


def policy_values(options: Iterable[tuple[str, str]]) -> dict[str, int | bool]:
    """The `allocator` fields that these options set. A value that jemalloc would refuse sets nothing."""
    found: dict[str, int | bool] = {}
    for option, text in options:
        if option == "background_thread" and text in ("true", "false"):
            found[option] = text == "true"
        elif option == "narenas" and re.fullmatch(r"[1-9][0-9]{0,17}", text):
            found[POLICY[option]] = int(text)
        elif option in ("dirty_decay_ms", "muzzy_decay_ms") and re.fullmatch(r"-1|0|[1-9][0-9]{0,17}", text):
            found[option] = int(text)
    return found


def option_problems(text: str) -> list[str]:
    """The options that jemalloc would refuse. It would only print a line about each, and go on without it."""
    problems = []
    for option, value, whole in split("MALLOC_CONF", text):
        if ":" not in whole:
            problems.append(f"MALLOC_CONF holds {whole}. Write each option as name:value, with commas between")
        elif option not in _OPTIONS and not option.startswith("experimental_"):
            match = nearest(option, _OPTIONS)
            advice = f"Did you mean {match}?" if match else "See the opt.* entries of `man jemalloc`"
            problems.append(f"MALLOC_CONF has the unknown jemalloc option {option}. {advice}")
        elif option in POLICY and not policy_values([(option, value)]):
            takes = {"background_thread": "true or false", "narenas": "a count from 1"}
            problems.append(f"MALLOC_CONF has {whole}, but {option} takes {takes.get(option, 'milliseconds, or -1')}")
    return problems
