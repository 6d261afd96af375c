"""Pipelines whose steps work column by column, cut into a transform and a last estimator."""

from gpu_pfi.models.pipelines.splitting import Split, split_pipeline

__all__ = ["Split", "split_pipeline"]
