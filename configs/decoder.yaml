# Adapts GPT-2 to a help desk's replies, and distils it into a smaller decoder.
output: runs/replies
model: openai-community/gpt2
corpus: {files: [tickets/*.csv], text: Reply}
pretrain: {}
distill: {student: {layers: 4, hidden: 384}}
