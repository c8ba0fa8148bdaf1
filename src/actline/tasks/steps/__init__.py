"""Finding taught steps in long recordings, from dense motion and their order."""
