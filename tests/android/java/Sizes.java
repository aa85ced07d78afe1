import java.io.File;
import java.nio.FloatBuffer;
import java.util.Arrays;
import org.flashmem.Engine;
import org.flashmem.FlashMemException;
import org.flashmem.Request;
import org.flashmem.Tensor;

/** Runs the package of `write_doubler` at changing sizes. Usage: Sizes PACKAGE RUNS */
public final class Sizes {
  private final Request request;
  private final Tensor x;
  private final Tensor z;
  private final Tensor y;
  private final long[] shape = {0, 3};
  private int runs;

  private Sizes(Request request) {
    this.request = request;
    x = request.input("x");
    z = request.input("z");
    y = request.output("y");
  }

  public static void main(String[] arguments) {
    try (Engine engine = new Engine.Builder().build()) {
      Sizes sizes = new Sizes(engine.load(new File(arguments[0])).newRequest());
      sizes.describesAndRefuses();
      Garbage.measure("sizes", Integer.parseInt(arguments[1]), sizes::runAtTheNextSize);
      long rows = sizes.y.getSize(0);
      sizes.request.close();
      Sample.require(sizes.y.getFloats().remaining() == 3 * rows, "sizes outlive the request");
    }
  }

  private void runAtTheNextSize() {
    int rows = 1 + runs++ * 4 % 9;
    shape[0] = rows;
    FloatBuffer first = x.setSize(0, rows).getFloats();
    FloatBuffer second = z.setShape(shape).getFloats();
    while (first.hasRemaining()) {
      first.put(first.position());
      second.put(runs);
    }
    if (runs % 2 == 0) {
      request.run();
    } else {
      request.submit();
      x.setSize(0, 9); // Too late for this run.
      request.await();
    }
    FloatBuffer answer = y.getFloats();
    Sample.require(y.getSize(0) == 2 * rows && answer.remaining() == 6 * rows, "live sizes");
    Sample.require(y.getBytes().remaining() == 24 * rows, "the bytes end with them");
    for (int i = 0; i < 6 * rows; i++) {
      Sample.require(answer.get() == i % (3 * rows) + runs, "the answer is the sum");
    }
  }

  private void describesAndRefuses() {
    long[][] shapes = {x.getMinShape(), x.getShape(), y.getMinShape(), y.getMaxShape()};
    Sample.require(
        Arrays.deepToString(shapes).equals("[[1, 3], [9, 3], [2, 3], [18, 3]]"), "the ranges");
    refuses(IllegalArgumentException.class, "takes 1 to 9", () -> x.setSize(0, 10));
    refuses(IllegalArgumentException.class, "takes 1 to 9", () -> x.setSize(0, 0));
    refuses(IllegalArgumentException.class, "takes 3 to 3", () -> x.setShape(2, 4));
    refuses(IllegalArgumentException.class, "each axis", () -> x.setShape(2));
    refuses(IllegalArgumentException.class, "no axis 2", () -> x.getSize(2));
    refuses(IllegalStateException.class, "is an output", () -> y.setSize(0, 2));
    Sample.require(x.getSize(0) == 9, "a refusal changes nothing");
    x.setSize(0, 2);
    refuses(FlashMemException.class, "'z'", request::run);
  }

  private static void refuses(Class<?> kind, String words, Runnable mistake) {
    try {
      mistake.run();
    } catch (RuntimeException e) {
      Sample.require(kind.isInstance(e) && e.getMessage().contains(words), e.toString());
      return;
    }
    throw new AssertionError("not refused: " + words);
  }
}
