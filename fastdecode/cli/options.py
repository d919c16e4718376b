"""Options that several commands share."""

from typing import Annotated, Literal

from typer import Argument, Option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Prompt = Annotated[str | None, Argument(help="The text to continue, or - to read it from stdin.")]
Model = Annotated[str, Option("--model", help="A Hugging Face Hub id or a directory, of a model or a PEFT adapter.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1, mps, ... or auto, which prefers an accelerator.")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    Option(help="auto is float32 on a CPU, and the checkpoint's dtype on other devices."),
]
Chat = Annotated[bool, Option("--chat", help="Send the prompt as a user message, through the chat template.")]
MaxNewTokens = Annotated[int, Option(help="The maximum number of tokens to generate.")]
Seed = Annotated[int | None, Option(help="The random seed, for reproducible sampling.")]
Standardize = Annotated[
    bool, Option("--standardize", help="Standardise the hidden states in the penalty. GPT-2 small needs it.")
]
Speculate = Annotated[bool, Option(help="Verify drafts, to get several tokens from a forward pass.")]
AssistantModel = Annotated[str | None, Option(help="A smaller model with the same tokenizer, which adds drafts.")]
System = Annotated[str | None, Option(help="The system message of the chat.")]
Stop = Annotated[list[str] | None, Option(help="End an output before this string. Repeatable.")]
PenaltyAlpha = Annotated[
    float | None, Option(help="The weight of the degeneration penalty; 0 is greedy. [default: 0.6, unless sampling]")
]
TopK = Annotated[
    int | None, Option(help="The candidate count, or the sampling filter. [default: 4; in sampling, the model's]")
]
DoSample = Annotated[bool, Option("--do-sample", help="Sample. The next three flags imply it.")]
Temperature = Annotated[float | None, Option(help="Divides the logits.")]
TopP = Annotated[float | None, Option(help="Keep the most likely tokens, up to this cumulative probability.")]
MinP = Annotated[float | None, Option(help="Drop tokens below this fraction of the highest probability.")]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1, penalises tokens that have occurred.")]
