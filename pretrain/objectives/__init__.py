"""Pretraining objectives: masked and causal language modeling, and sentence-pair prediction."""
