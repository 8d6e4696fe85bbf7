"""Measure how reliably `compare_models` reports drift in daily updates of package descriptions, and its time.

A topic counts as reported if, in the update in which it changes or in the next one, a cluster has a status
of the expected direction, and no other topic's row fraction changed more in that cluster and direction.
A false positive is an update without drift in which any cluster is not stable.
"""

import argparse
import copy
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.measure import measure_min_seconds, print_table
from benchmarks.package_stream import START_DAY, TRIPLING_DAY, Drift, load_descriptions, split_into_days
from gpu_birch import BICO, compare_models

DRIFTS = [
    Drift("perl", ("games", "fonts"), "python"),
    Drift("haskell", ("gnu-r", "ocaml"), "rust"),
    Drift("javascript", ("ruby", "lisp"), "perl"),
    Drift("golang", ("java", "games"), "haskell"),
    Drift("python", ("rust", "sound"), "javascript"),
]


def iterate_updates(X, days, k, seed):
    """Yield the day's index, and the models before and after it."""
    model = BICO(k, metric="cosine", random_state=seed).fit(X[days[0]])
    for day, indices in enumerate(days[1:], 1):
        old, model = model, copy.deepcopy(model).partial_fit(X[indices])
        yield day, old, model


def find_reported_topics(X, topics, before, after, old, new):
    """Return {(topic, sign)} for the changed clusters. `before` and `after` are row indices."""
    table, (names, codes) = compare_models(old, new), np.unique(topics, return_inverse=True)
    reported = set()
    for model, column, signs_by_status in (
        (new, "label", {"new": [1], "grown": [1], "shrunk": [-1], "moved": [1, -1]}),
        (old, "previous_label", {"removed": [-1]}),
    ):
        differences = np.zeros((len(model.cluster_centers_), len(names)))
        for indices, sign in (before, -1), (after, 1):
            np.add.at(differences, (model.predict(X[indices]), codes[indices]), sign / len(indices))
        for label, status in zip(table[column], table.status, strict=True):
            reported |= {
                (names[(sign * differences[label]).argmax()], sign)
                for sign in signs_by_status.get(status, [])
            }
    return reported


def measure_detection(X, topics, k, seed):
    """Return counts for one stream without drift, and for one with `DRIFTS[seed]`."""
    drift, counts = DRIFTS[seed % len(DRIFTS)], Counter()
    for _, old, new in iterate_updates(X, split_into_days(topics, None, seed), k, seed):
        counts.update(
            {
                "updates without drift": 1,
                "false alarms": int(any(compare_models(old, new).status != "stable")),
            }
        )
    events = {(drift.stopping, -1): START_DAY, (drift.tripling, 1): TRIPLING_DAY}
    events |= {(topic, 1): START_DAY for topic in drift.starting}
    days, missed = split_into_days(topics, drift, seed)[: TRIPLING_DAY + 2], set(events)
    for day, old, new in iterate_updates(X, days, k, seed):
        if day >= START_DAY:
            reported = find_reported_topics(X, topics, np.concatenate(days[:day]), days[day], old, new)
            missed -= {event for event in reported if events.get(event) in (day - 1, day)}
    print(f"k = {k}, seed {seed}: missed {sorted(topic for topic, _ in missed)}", flush=True)
    counts.update({"changed topics": len(events), "reported": len(events) - len(missed)})
    return counts


def measure_comparison_seconds(X, k, repeats):
    """Time the comparison across an update with the last 14th of `X`."""
    split = len(X) * 13 // 14
    old = BICO(k, metric="cosine", random_state=0).fit(iter([X[:split]]))
    new = copy.deepcopy(old).partial_fit(X[split:])
    new.predict(X[:1])
    return {"compare_models s": measure_min_seconds(compare_models, old, new, repeats=repeats)}


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["detection", "time"])
    parser.add_argument("--data", type=Path, default=Path(), help="the cache directory for embeddings")
    parser.add_argument("-k", type=int, nargs="+", dest="ks", help="default: 30 200, or 1000 100000 for time")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 15))
    options = parser.parse_args(arguments)
    X, topics, _ = load_descriptions(options.data)
    table = {}
    if options.part == "detection":
        for k in options.ks or [30, 200]:
            table[f"{k:,}"] = totals = Counter()
            for seed in options.seeds:
                totals.update(measure_detection(X, topics, k, seed))
        print_table("k", table, "d")
        return
    for k in options.ks or [1000, 100_000]:
        is_small = k <= len(X) // 10
        rows = np.random.default_rng(0).permutation(X) if is_small else datasets.generate_noise(10 * k, 32)
        name = f"{'descriptions' if is_small else 'noise'}, {len(rows):,} x {rows.shape[1]}, k = {k:,}"
        table[name] = measure_comparison_seconds(rows, k, 3 if is_small else 1)
    print_table("set", table, ".2f")


if __name__ == "__main__":
    main()
