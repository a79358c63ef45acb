# Extends RoBERTa from 512 positions to 2,048.
output: runs/longer
model: FacebookAI/roberta-base
corpus: {files: [reports/*.md], document: file, max_length: 2048}
pretrain: {extend_positions: true}
