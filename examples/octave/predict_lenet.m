function probabilities = predict_lenet(file, images)
  % What net.predict gives for LeNet, from the file that net.export("lenet.mat") wrote.
  % images is rows x 28 x 28, with pixels from 0 to 255. probabilities is rows x 10.
  p = load(file);
  probabilities = zeros(size(images, 1), numel(p.ip2_bias));
  for row = 1:size(images, 1)
    x = permute(double(images(row, :, :)), [2 3 1]) / 256;   % height x width x channels
    x = max_pool(convolve(x, p.conv1_weight, p.conv1_bias));
    x = max_pool(convolve(x, p.conv2_weight, p.conv2_bias));
    x = reshape(permute(x, [2 1 3]), [], 1);                 % minidl flattens with the width running fastest
    x = max(p.ip1_weight * x + p.ip1_bias(:), 0);
    x = p.ip2_weight * x + p.ip2_bias(:);
    x = exp(x - max(x));
    probabilities(row, :) = x / sum(x);
  end
end

function y = convolve(x, weight, bias)
  % weight is filters x channels x height x width. filter2 slides it without flipping, as minidl does.
  for f = 1:size(weight, 1)
    total = double(bias(f));
    for c = 1:size(weight, 2)
      total = total + filter2(double(squeeze(weight(f, c, :, :))), x(:, :, c), 'valid');
    end
    y(:, :, f) = total;
  end
end

function y = max_pool(x)
  y = max(x(1:2:end, :, :), x(2:2:end, :, :));
  y = max(y(:, 1:2:end, :), y(:, 2:2:end, :));
end
