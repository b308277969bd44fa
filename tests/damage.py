"""What a crash or a full disk can leave of a file."""

DAMAGES = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "zeros": lambda content: content[:300] + bytes(len(content[300:700])) + content[700:],
    "one bit": lambda content: content[:400] + bytes([content[400] ^ 1]) + content[401:],
}
