# A base model is prompted in turns, with no stop string at the end of its turn.
recipe: math-grpo
steps: 3
model: {name: EleutherAI/pythia-14m, train_layers: 2}
data:
  chat: false
  system_prompt: null
  response_prefix: ""
  template: "Q: What is 1 + 1?\nA: 2\nQ: What is 2 + 1?\nA: 3\nQ: {prompt}\nA:"
sampling: {max_new_tokens: 12}
