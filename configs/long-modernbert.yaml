# Continues pretraining ModernBERT with one report per document.
output: runs/reports
model: answerdotai/ModernBERT-base
corpus: {files: [reports/*.md], document: file, max_length: 8192}
pretrain: {}
