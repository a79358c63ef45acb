# A search model: a summary finds its description.
output: runs/similar
model: sentence-transformers/all-MiniLM-L12-v2
task: {kind: embed, train: tickets/*.csv, text: Summary, pair: Description, max_length: 128}
distill: {student: {speedup: 3}}
export: {}
