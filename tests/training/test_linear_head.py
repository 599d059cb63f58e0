import torch

from bplat.training.modes.frozen import cross_validate, fit_heads


def blobs(distance):
    torch.manual_seed(0)
    labels = torch.arange(90) % 3
    return 100 + 5 * (distance * torch.randn(3, 40)[labels] + torch.randn(90, 40)), labels


def test_cross_validation_decays_noise_hard_and_a_clear_signal_little():
    groups = [str(index) for index in range(90)]
    noise, clear = (cross_validate(*blobs(distance), 3, groups) for distance in (0, 2))
    assert noise[0] == 1 and clear[0] <= 1e-3
    assert torch.equal(clear[1].argmax(1), blobs(2)[1])


def test_a_copy_of_an_image_cannot_give_its_label_away():
    features, labels = blobs(0)
    features, labels = features[:30].repeat(3, 1), labels[:30].repeat(3)
    grouped, apart = (cross_validate(features, labels, 3, [str(i % n) for i in range(90)]) for n in (30, 90))
    assert (grouped[1].argmax(1) == labels).float().mean() < 0.6
    assert (apart[1].argmax(1) == labels).float().mean() > 0.9


def test_a_rare_class_counts_as_much_as_a_common_one():
    features, labels = torch.ones(20, 2), (torch.arange(20) < 2).long()
    for balance, share in ((True, 0.5), (False, 0.1)):
        (head,) = fit_heads(features, labels, 2, [1.0], balance)
        assert abs(head(features).softmax(1)[0, 1] - share) < 0.01


def test_smoothing_keeps_the_logits_of_easy_classes_small():
    features, labels = blobs(5)
    (plain,), (smoothed,) = (fit_heads(features, labels, 3, [1e-4], smoothing=amount) for amount in (0, 0.1))
    assert smoothed(features).abs().max() < 3 < 6 < plain(features).abs().max()
