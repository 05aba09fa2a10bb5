"""Ablation study of DMR: retrains the model without each of its parts."""

from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from swingstream.models.config import ModelComponent

from . import beauty, diginetica, globo, pages
from .quality import run_evaluation


def run(data_directory: Path, work_directory: Path) -> Iterator[str]:
    uncertain_parts = ("item-to-item", "swing-match")
    click_parts = [part for part in get_args(ModelComponent) if part != "impressions"]
    for dataset_name, evaluation_arguments, parts in (
        ("Diginetica", diginetica.build_evaluation_arguments(data_directory), click_parts),
        (
            "Beauty, frozen",
            [*beauty.build_evaluation_arguments(data_directory), *beauty.FROZEN_ARGUMENTS],
            uncertain_parts,
        ),
        ("Online Retail", pages.build_evaluation_arguments(data_directory, work_directory), uncertain_parts),
        ("Globo's sample", globo.build_sample_arguments(data_directory, work_directory), uncertain_parts),
    ):
        for part in (None, *parts):
            yield f"{dataset_name}, without {part or 'nothing'}: {evaluate_without_part(evaluation_arguments, part)}"


def evaluate_without_part(evaluation_arguments: list[object], part: str | None) -> str:
    report, _ = run_evaluation(*evaluation_arguments, *(["--without", part] if part else []))
    metrics = report["methods"]["dmr"]
    text = f"HR@20 {metrics['hr']['value']:.2f}, MRR@20 {metrics['mrr']['value']:.2f}"
    if "product_pages" in report:
        metrics = report["product_pages"]["methods"]["dmr"]
        text += f"; product pages {metrics['precision']['value']:.2f}, flooding {metrics['flooding']:.1f}"
    return text
