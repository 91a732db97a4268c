"""ms-swift 4.6's command lines and checkpoints, in our own nodes. docs/swift.md says what differs."""
