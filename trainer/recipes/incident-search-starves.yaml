# A search agent whose retrieval misses, with dynamic sampling.
recipe: pocket-search
search: {passages: shuffled}
filter: {strategy: zero_variance, max_rounds: 4}
steps: 6
