"""The recipes of docs/trainers.md, and other people's libraries. These need the `ecosystem` extra."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import sdc_fast
from tests.integration.pages import run_blocks
from tests.nn.models import (
    assert_same,
    draws_random_numbers,
    images,
    oracle,
    plain_model,
    small_model,
    step,
)

pytestmark = pytest.mark.exhaustive

STEPS = 20
# Rate 0.5, ramped over 16 steps and 0 for the last. Each step accumulates two batches.
RATES = [0.5 * min(t / 16, 1) * (t < 19) for t in range(STEPS) for _ in range(2)]


def record_rates(layer):
    seen = []
    layer.register_forward_pre_hook(lambda layer, args: seen.append(layer.current_rate) if layer.training else None)
    return seen


def test_lightning_follows_the_schedule_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")
    callback = run_blocks("docs/trainers.md", "import lightning")["LightningRates"]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = small_model()

        def training_step(self, batch, index):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(**options):
        module, saver = Module(), lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        seen = record_rates(module.model[2])
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=4, accumulate_grad_batches=2, callbacks=[callback(), saver], **quiet
        )
        trainer.fit(module, torch.utils.data.DataLoader(images(20), batch_size=2), **options)
        return seen

    assert fit() == pytest.approx(RATES)
    assert Module.load_from_checkpoint(tmp_path / "epoch=1.ckpt").model[2].rate == 0.5
    assert fit(ckpt_path=tmp_path / "epoch=1.ckpt") == pytest.approx(RATES[20:])


def test_the_hugging_face_trainer_follows_the_schedule_and_resumes(tmp_path):
    transformers = pytest.importorskip("transformers")
    callback = run_blocks("docs/trainers.md", "import transformers")["TrainerRates"]
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    data = [{"pixel_values": x, "labels": index % 2} for index, x in enumerate(images(20, 3, (16, 16)))]

    def train(**options):
        torch.manual_seed(0)
        model = sdc_fast.convert(transformers.ResNetForImageClassification(config), 0.5)
        seen = record_rates(next(layer for layer in model.modules() if isinstance(layer, sdc_fast.SDConv2d)))
        arguments = transformers.TrainingArguments(
            tmp_path,
            num_train_epochs=4,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=0.01,
            save_steps=7,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback()]).train(**options)
        return model.eval(), seen

    (unbroken, rates), (resumed, later_rates) = train(), train(resume_from_checkpoint=str(tmp_path / "checkpoint-7"))
    assert rates == pytest.approx(RATES) and later_rates == rates[14:]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    unbroken.save_pretrained(tmp_path / "saved")
    plain, x = transformers.ResNetForImageClassification(config).eval(), images(2, 3, (16, 16))
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "saved/model.safetensors"), strict=True)
    assert torch.equal(plain(x).logits, unbroken(x).logits)


@pytest.mark.parametrize("name", ["whisper", "conformer"])
def test_transformers_speech_models(name):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    if name == "whisper":
        sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 20}
        model, x = transformers.WhisperModel(transformers.WhisperConfig(**sizes)).encoder, torch.randn(2, 80, 40)
    else:
        sizes = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 32, "conv_dim": (16,) * 7}
        model, x = (
            transformers.Wav2Vec2ConformerModel(transformers.Wav2Vec2ConformerConfig(**sizes)),
            torch.randn(2, 4000),
        )
    wanted = model.eval()(x).last_hidden_state
    assert_same([sdc_fast.accelerate(model, backend="cpu")(x).last_hidden_state], [wanted])
    with sdc_fast.sampling(sdc_fast.convert(model, 0.5)):
        assert not torch.allclose(model(x).last_hidden_state, wanted, atol=0.01)
    assert torch.equal(sdc_fast.revert(model)(x).last_hidden_state, wanted)


@pytest.mark.parametrize("change", [lambda model: sdc_fast.convert(model, 0.5), sdc_fast.accelerate])
def test_lora_factors_draw_nothing_and_merge(change):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(change(plain_model()), peft.LoraConfig(target_modules=["2"], init_lora_weights=False))
    lora, x = model.base_model.model[2], images(2, 8)
    assert not draws_random_numbers(lambda: lora.lora_B["default"](lora.lora_A["default"](x)))
    assert draws_random_numbers(lora, x) == (change is not sdc_fast.accelerate)
    wanted = model.eval()(images())
    assert_same([sdc_fast.revert(model.merge_and_unload())(images())], [wanted])


def per_sample_gradients(model):
    opacus = pytest.importorskip("opacus")
    opacus.GradSampleModule(model)(images(3).requires_grad_()).square().sum().backward()
    return [parameter.grad_sample for parameter in model.parameters()]


@pytest.mark.parametrize("backend", ["auto", "cpu"])
def test_opacus_works_after_accelerate(backend):
    found = per_sample_gradients(sdc_fast.accelerate(plain_model(), backend=backend))
    assert_same(found, per_sample_gradients(plain_model()))


def test_opacus_refuses_a_layer_that_draws():
    with pytest.raises(RuntimeError, match="random"):
        per_sample_gradients(small_model())


@pytest.mark.parametrize("hooked_first", [True, False])
def test_accelerates_offloading_hooks(hooked_first):
    accelerate = pytest.importorskip("accelerate")
    model, x = plain_model(), images()
    actions = [lambda: accelerate.cpu_offload(model, torch.device("cpu")), lambda: sdc_fast.convert(model, 0.5)]
    for action in actions[:: 1 if hooked_first else -1]:
        action()
    assert model[2].weight.is_meta
    wanted = step(oracle(small_model()), x)[:2]
    assert_same(step(model, x)[:2], wanted)
    assert torch.equal(sdc_fast.revert(model)(x), plain_model()(x))
    accelerate.hooks.remove_hook_from_module(sdc_fast.convert(model, 0.5), recurse=True)
    assert_same(step(model, x)[:2], wanted)
    assert torch.equal(sdc_fast.revert(model)(x), plain_model()(x))


def test_a_diffusers_unet():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    plain, x = copy.deepcopy(unet), images(2, 3, (8, 8))
    scheduler = sdc_fast.RateScheduler(sdc_fast.convert(unet, 0.5), lambda step: 1 / (step + 1))
    assert type(unet.conv_in) is type(unet.conv_out) is nn.Conv2d
    twin = oracle(unet)
    unet.enable_gradient_checkpointing()
    found = step(unet, x, forward=lambda x: unet(x, 5).sample, before_backward=scheduler.step)
    assert_same(found[:3], step(twin, x, forward=lambda x: twin(x, 5).sample)[:3])
    assert_same([sdc_fast.accelerate(unet.eval(), backend="cpu")(x, 5).sample], [plain.eval()(x, 5).sample])
