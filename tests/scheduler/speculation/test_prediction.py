from outrider.scheduler.speculation.lookup.prediction import Prediction


def test_a_prediction_that_repeats_a_passage_is_followed_in_order():
    passage = "".join(map(chr, range(200, 250)))
    predicted = "".join(f"{passage}{number}" for number in range(4))
    prediction, guessed = Prediction("prompt", predicted), ""
    for length in range(len(predicted)):
        prediction.follow("prompt" + predicted[:length])
        guessed += chr(next(prediction.look_up("prompt" + predicted[:length])).token_id)
    assert guessed == predicted
