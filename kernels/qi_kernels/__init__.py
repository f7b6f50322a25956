"""Operations: a torch reference (`ops`) and tuned versions of each (`tuned`)."""
