"""Small tools that every package may use. They import nothing of ours but `errors`."""
