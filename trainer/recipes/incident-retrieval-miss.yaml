# Each search returns another question's passage.
recipe: pocket-search
search: {passages: shuffled}
