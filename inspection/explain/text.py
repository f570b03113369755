"""An explanation as plain text."""

from meshloom.inspection.explain import tables
from meshloom.inspection.explain.facts import Facts
from meshloom.inspection.text_table import printable, table


def format_text(facts: Facts) -> str:
    summary = tables.settings(facts) | {
        "kernels": str(len(facts.report.kernels)),
        "launches a call": str(facts.report.launches),
    }
    if estimate := facts.estimate:
        total = tables.duration(estimate.seconds)
        summary["estimated time a call"] = f"{total} ({tables.estimate_text(estimate)})"
    parts = tables.memory, tables.collectives, tables.tensors, tables.wide
    paragraphs = (
        "\n".join(f"{name}: {text}" for name, text in summary.items()),
        *(table(*part(facts)) for part in parts),
        "\n".join(f"note: {printable(note)}" for note in tables.notes(facts)),
    )
    return "\n\n".join(filter(None, paragraphs))
