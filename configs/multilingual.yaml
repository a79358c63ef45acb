# Questions in Chinese and English, from the text to a bundle.
output: runs/multilingual
model: FacebookAI/xlm-roberta-base
corpus: {files: [passages/*.txt]}
pretrain: {}
task: {kind: answer, train: [xquad.zh.json, xquad.en.json]}
export: {}
