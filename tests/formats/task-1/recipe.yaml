output: run
model: model
task: {kind: classify, train: one.csv, steps: 30, learning_rate: 0.01}
distill: {student: {layers: 1, hidden: 8}, steps: 6, augment: 1}
