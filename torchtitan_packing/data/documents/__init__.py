"""Records to tokens and labels: the tokenizer, chats and transforms."""
